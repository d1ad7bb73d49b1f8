"""Our names against those in FlashInfer's own wheel, whose source is parsed and never run."""

import ast
import inspect
import zipfile

import pytest
import torch

from cubin_dispatch import flashinfer

RELEASE = "flashinfer-python==0.7.8"
SOURCES = {
    "attention": ["attention/_core.py"],
    "mla": ["mla/_core.py", "mla/_batch_mla/_wrapper.py"],
    **{x: [f"{x}.py"] for x in ("cascade", "decode", "page", "prefill", "sparse", "utils", "xqa")},
}
ALIASES = {  # of what is defined under another module or name
    "decode": {"get_device_sm_count", "xqa", *flashinfer.mla.__all__},
    "prefill": {"single_prefill_with_kv_cache_return_lse"},
}
ABSENT_METHODS = {"prewarm_paged_kv_stride_variant", "resolved_backend", "workspace_size"}
# We released the last two arguments in the other order, and tell them apart by their types.
REORDERED = {"fast_decode_plan"}


@pytest.fixture(scope="module")
def wheel(pip_download):
    with zipfile.ZipFile(pip_download(RELEASE)) as archive:
        yield archive


def definitions(body):
    """The last of each name, which follows its overloads."""
    return {x.name: x for x in body if isinstance(x, ast.FunctionDef | ast.ClassDef)}


def signature_of(node):
    """Defaults are literals, or torch's dtypes."""
    a, kinds = node.args, inspect.Parameter

    def default(value):
        if isinstance(value, ast.Attribute):
            return getattr(torch, value.attr)
        return kinds.empty if value is None else ast.literal_eval(value)

    padded = [None] * (len(a.args) - len(a.defaults)) + a.defaults
    positional = [(x.arg, default(value)) for x, value in zip(a.args, padded, strict=True)]
    named = [(x.arg, default(value)) for x, value in zip(a.kwonlyargs, a.kw_defaults, strict=True)]
    return positional, named


def differences(ours, node, is_lse_alias):
    positional, named = signature_of(node)
    found = inspect.signature(ours).parameters
    order = [name for name, x in found.items() if x.kind is x.POSITIONAL_OR_KEYWORD]
    if node.name not in REORDERED and order[: len(positional)] != [x for x, _ in positional]:
        yield f"takes {order} by position"
    for name, default in positional + named:
        if name not in found:
            yield f"lacks {name}"
        elif name == "return_lse" and is_lse_alias:
            continue
        elif default != found[name].default and default is not inspect.Parameter.empty:
            yield f"has {name}={found[name].default!r}, not {default!r}"


def methods_of(node, classes):
    """With those that it inherits, and with aliases such as `run_return_lse`."""
    methods = {}
    for base in filter(None, map(classes.get, map(ast.unparse, node.bases))):
        methods |= methods_of(base, classes)
    methods |= definitions(node.body)
    for alias in (x for x in node.body if isinstance(x, ast.Assign)):
        is_partial = isinstance(alias.value, ast.Call) and alias.value.args
        if method := methods.get(ast.unparse(alias.value.args[0] if is_partial else alias.value)):
            methods[ast.unparse(alias.targets[0])] = method
    return methods


def pairs_of(ours, node, classes):
    """Each function of ours, and its definition there."""
    if isinstance(node, ast.FunctionDef):
        yield node.name, ours, node
        return
    for name, method in methods_of(node, classes).items():
        is_property = "property" in map(ast.unparse, method.decorator_list)
        public = "plan" if name == "_plan_impl" else name  # the decode wrapper's takes **kwargs
        is_private = public.startswith("_") and public != "__init__"
        if not (is_property or is_private or public in ABSENT_METHODS):
            yield f"{node.name}.{public}", getattr(ours, public), method


def definitions_in(wheel, module):
    trees = (ast.parse(wheel.read(f"flashinfer/{path}")) for path in SOURCES[module])
    return definitions([node for tree in trees for node in tree.body])


@pytest.mark.parametrize("module", SOURCES)
def test_each_name_takes_every_argument_that_it_has_there(wheel, module):
    theirs = definitions_in(wheel, module)
    classes = theirs | (definitions_in(wheel, "prefill") if module == "attention" else {})
    ours = inspect.getmodule(flashinfer.xqa) if module == "xqa" else getattr(flashinfer, module)
    own = [name for name in ours.__all__ if name in theirs]
    assert set(ours.__all__) - set(own) <= ALIASES.get(module, set())
    wrong = [
        f"{path} {difference}"
        for name in own
        for path, function, node in pairs_of(getattr(ours, name), theirs[name], classes)
        for difference in differences(function, node, path.endswith("_return_lse"))
    ]
    assert own and not wrong, "\n".join(wrong)


def test_the_decode_plan_takes_by_position_what_it_does_there(wheel):
    body = ast.parse(wheel.read("flashinfer/decode.py")).body
    assigned = {ast.unparse(x.targets[0]): x.value for x in body if isinstance(x, ast.Assign)}
    theirs = ast.literal_eval(assigned["_BATCH_DECODE_PLAN_LEGACY_POS_ARGS"])
    ours = inspect.getfullargspec(flashinfer.BatchDecodeWithPagedKVCacheWrapper.plan).args
    assert tuple(ours[ours.index("page_size") + 1 :]) == theirs


def test_each_name_is_at_the_top_level_if_it_is_there(wheel):
    tree = ast.parse(wheel.read("flashinfer/__init__.py"))
    imports = [x for x in ast.walk(tree) if isinstance(x, ast.ImportFrom)]
    theirs = {alias.asname or alias.name for x in imports for alias in x.names}
    ours = {x for module in SOURCES.keys() - {"xqa"} for x in getattr(flashinfer, module).__all__}
    assert ours & theirs == set(flashinfer.__all__) - (SOURCES.keys() - {"xqa"})
