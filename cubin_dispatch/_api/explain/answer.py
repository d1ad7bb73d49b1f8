"""Which kernels a call or a model gets on a GPU that need not be here, and why not."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from cubin_dispatch._api.explain.call import call
from cubin_dispatch._api.explain.model_config import read_questions
from cubin_dispatch._api.explain.question import CHOICES, SCALED_ROWS, USUAL, Question
from cubin_dispatch._artifacts import Bundle
from cubin_dispatch._artifacts.kernel_index import parse_arch
from cubin_dispatch._artifacts.lock_file import Uses, add_to_lock
from cubin_dispatch._artifacts.resolve import as_path
from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._ops.checks import integer, non_negative, one_of
from cubin_dispatch._runtime.recorder import Launch, dry_run, overriding
from cubin_dispatch._torch.probe import Probe
from cubin_dispatch.selectors._registry import families_for

# Of an A100, RTX 3090, Jetson AGX Orin, L40S, H100, B200, B300, RTX 5090 and DGX Spark.
_SM_COUNTS = {80: 108, 86: 82, 87: 16, 89: 142, 90: 132, 100: 148, 103: 148, 120: 170, 121: 48}
_SWITCHES = ("non_causal", "skip_softmax", "alibi")


@dataclass(frozen=True)
class ExplainedCall:
    """One call, and either its launches or why it has none."""

    settings: dict[str, Any]  # by the names of `explain`'s arguments
    launches: tuple[Launch, ...]
    refusal: str | None
    family: str | None = None  # that serves it
    passed_over: dict[str, str] = field(default_factory=dict)  # why each earlier family does not


@dataclass(frozen=True)
class Explanation:
    """True if every call has a kernel."""

    arch: str
    sm_count: int
    calls: tuple[ExplainedCall, ...]
    remedies: tuple[dict[str, Any], ...]  # each holds arguments that would give every call one
    _uses: Uses = field(repr=False, compare=False)

    def __bool__(self) -> bool:
        return all(each.refusal is None for each in self.calls)

    def write_lock(self, path: str | os.PathLike[str]) -> None:
        """Adds to a lock file every kernel that the calls can get at any batch size and lengths."""
        if refusals := [each.refusal for each in self.calls if each.refusal]:
            raise UnsupportedProblemError(
                f"{path} was not written: {len(refusals)} of {len(self.calls)} calls have no "
                f"kernel. {refusals[0]}"
            )
        add_to_lock(as_path(path, "a lock file"), self._uses)


def explain(
    arch: str,
    *,
    config: str | os.PathLike[str] | None = None,
    sm_count: int | None = None,
    tensor_parallel: int = 1,
    phase: str | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    head_dim_v: int | None = None,
    dtype: str | None = None,
    kv_dtype: str | None = None,
    out_dtype: str | None = None,
    page_size: int | None = None,
    batch: int | None = None,
    q_len: int | None = None,
    kv_len: int | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    top_k: int | None = None,
    non_causal: bool | None = None,
    skip_softmax: bool | None = None,
    window_right: int | None = None,
    alibi: bool | None = None,
) -> Explanation:
    """The launches of one call, or of each kind of call that a model makes. It needs no GPU.

    The arguments are the flags of `cubin-fetch explain`. `config` is a Hugging Face config.json or
    its directory, and the arguments from `phase` on override it. Without it, their defaults are a
    Llama-3-8B decode step. A call that has no kernel is reported in the result, not raised.
    """
    arguments = locals()
    names = (each.name for each in dataclasses.fields(Question))
    given = {name: _checked(name, arguments[name]) for name in names if arguments[name] is not None}
    if config == "" or not isinstance(config, str | os.PathLike | None):
        raise InvalidArgumentError("config must be the path of a config.json or of its directory.")
    config = None if config is None else as_path(config, "config")
    questions = _questions(config, given, _checked("tensor_parallel", tensor_parallel))
    major, minor, _ = parse_arch(str(arch))
    number = 10 * major + minor
    first_family = families_for(number)[0].open(number)
    gpu = f"sm_{number}", _SM_COUNTS[number] if sm_count is None else sm_count
    kernels = [kernel for kernel, _ in first_family.preloadable()]
    calls = tuple(_answer(asked, gpu, kernels) for asked in questions)
    remedies = _find_remedies(questions, gpu) if any(each.refusal for each in calls) else ()
    uses: Uses = {}
    for kernel in kernels:
        uses.setdefault(cast(Bundle, kernel.bundle)._manifest, set()).add(kernel.file)
    return Explanation(*gpu, calls, tuple(remedies), uses)


def _checked(name: str, value: Any) -> Any:
    if name in CHOICES or name in _SWITCHES:
        one_of(name, value, CHOICES.get(name, (False, True)))
        return value
    return non_negative(name, value) if name == "soft_cap" else integer(name, value, 1)


def _questions(
    config: str | os.PathLike[str] | None, given: dict[str, Any], gpus: int
) -> list[Question]:
    phase = given.get("phase")
    questions = [USUAL[phase or "decode"]] if config is None else read_questions(Path(config))
    if phase:
        same = [asked for asked in questions if asked.phase == phase]
        questions = same or [asked for asked in questions if asked.phase == "prefill"] or questions
    questions = [asked.but(given) for asked in questions]
    are_mla = [asked.phase == "mla" for asked in questions]
    if given.get("top_k") and not all(are_mla):
        raise InvalidArgumentError("top_k goes with the phase mla.")
    if given.get("kv_dtype") == SCALED_ROWS and not any(are_mla):
        raise InvalidArgumentError(
            f"kv_dtype {SCALED_ROWS} goes with the phase mla, or with an MLA model's config."
        )
    return list(dict.fromkeys(_on_one_gpu(asked, gpus) for asked in questions))


def _on_one_gpu(asked: Question, gpus: int) -> Question:
    """KV heads are copied once there are more GPUs than heads."""
    if asked.heads % gpus or (asked.kv_heads % gpus and gpus % asked.kv_heads):
        raise InvalidArgumentError(
            f"a tensor parallelism of {gpus} does not divide {asked.heads}/{asked.kv_heads} heads."
        )
    heads, kv_heads = asked.heads // gpus, max(asked.kv_heads // gpus, 1)
    return dataclasses.replace(asked, heads=heads, kv_heads=kv_heads)


def _answer(asked: Question, gpu: tuple[str, int], kernels: list[Any]) -> ExplainedCall:
    """Adds to `kernels` all that such a call can get."""
    refusal, family, passed_over = None, None, {}
    with dry_run(*gpu) as launches:
        try:
            call(asked)
            with overriding(probe := Probe(loads_kernels=False)):
                call(asked)
            for selection in probe.selections:
                family, passed_over = selection.family, dict(selection.passed_over)
                kernels += [spec.kernel for spec in selection.launches]
                kernels += [kernel for kernel, _ in selection.alternatives()]
        except (InvalidArgumentError, UnsupportedProblemError) as error:
            refusal = str(error)
    return ExplainedCall(dataclasses.asdict(asked), tuple(launches), refusal, family, passed_over)


def _find_remedies(questions: list[Question], gpu: tuple[str, int]) -> list[dict[str, Any]]:
    """Other ways to serve the same model: those that change the types or the pages, else both."""
    types = list(_other_types(questions[0]))
    pages = [{"page_size": size} for size in (16, 64)]

    def works(change: dict[str, Any]) -> bool:
        return not any(_answer(asked.but(change), gpu, []).refusal for asked in questions)

    both = (one | other for one in types for other in pages)
    return list(filter(works, types + pages)) or list(filter(works, both))


def _other_types(asked: Question) -> Iterator[dict[str, Any]]:
    """Those that keep a quantized cache come first."""
    wide = asked.dtype if asked.dtype in ("bf16", "fp16") else "bf16"
    cache = asked.kv_dtype or asked.dtype
    choices = []
    if cache == SCALED_ROWS:
        choices, cache = [("bf16", SCALED_ROWS, "bf16"), (wide, "e4m3", wide)], "e4m3"
    choices += [("e4m3", cache, out) for out in (wide, "bf16")] if cache != wide else []
    choices += [("e4m3", cache, "e4m3")] if cache == "nvfp4" else []
    choices += [(each, each, each) for each in (wide, "bf16")]
    for choice in dict.fromkeys(choices):
        yield dict(zip(("dtype", "kv_dtype", "out_dtype"), choice, strict=True))
