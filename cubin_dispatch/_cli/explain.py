"""cubin-fetch explain"""

import argparse
import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from cubin_dispatch._api.explain.question import CHOICES, Question
from cubin_dispatch._cli import output
from cubin_dispatch._cli.launches import key_fields, show, show_launch

if TYPE_CHECKING:
    from cubin_dispatch._api.explain.answer import ExplainedCall


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 0 < int(text) < 1 << 31):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive 32-bit integer")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Needs no GPU. If a call has no kernel, it exits with 1 and writes no lock."
    add = parser.add_argument
    add("--arch", required=True, help="such as sm_89, sm_90 or sm_100")
    add("--sm-count", type=_count, metavar="N", help="(default: that of a usual such GPU)")
    add("--config", metavar="FILE", help="a model's config.json: explain each call that it makes")
    add("--tensor-parallel", type=_count, default=1, metavar="N", help="GPUs that share the heads")
    add("--lock", metavar="FILE", help="add to this lock file all that any batch or length needs")
    output.add_json_flag(parser)
    about = "These override --config. Without it, the defaults are a Llama-3-8B decode step."
    add = parser.add_argument_group("the call", about).add_argument
    add_count = functools.partial(add, type=_count, metavar="N")
    add("--phase", choices=CHOICES["phase"], help="ragged is prefill without pages")
    add_count("--heads")
    add_count("--kv-heads")
    add_count("--head-dim")
    add_count("--head-dim-v", help="V's, if it differs; for mla, the latent part")
    add("--dtype", choices=CHOICES["dtype"], help="the query's")
    add("--kv-dtype", choices=CHOICES["kv_dtype"], help="fp8_ds_mla is vLLM's format for mla")
    add("--out-dtype", choices=CHOICES["out_dtype"])
    add_count("--page-size")
    add_count("--batch", help="requests")
    add_count("--q-len", help="query tokens a request")
    add_count("--kv-len", help="keys of the longest request")
    add_count("--window", help="keys that a token sees, its own included")
    add_count("--window-right", help="with --non-causal, the later keys that a token sees")
    add_count("--top-k", help="for sparse mla")
    add("--soft-cap", type=float, metavar="X")
    add("--alibi", action="store_true", default=None)
    add("--non-causal", action="store_true", default=None)
    add("--skip-softmax", action="store_true", default=None)


def _report(answer: "ExplainedCall") -> dict[str, Any]:
    names = ("kernel", "key", "grid", "block", "cluster", "shared_bytes")
    launches = [
        {**{name: getattr(launch, name) for name in names}, "key_fields": key_fields(launch)}
        for launch in answer.launches
    ]
    choice = {"family": answer.family, "passed_over": answer.passed_over}
    return {"call": answer.settings, "launches": launches, "refusal": answer.refusal, **choice}


def _show(answer: "ExplainedCall") -> None:
    show("call", " ".join(f"{name}={value}" for name, value in answer.settings.items() if value))
    if answer.family:
        place = "that takes this call" if answer.passed_over else "in this GPU's order"
        show("family", f"{answer.family}, the first {place}")
    for family, reason in answer.passed_over.items():
        show("", f"{family} refuses: {reason}")
    for launch in answer.launches:
        show_launch(launch)
    for number, line in enumerate((answer.refusal or "").splitlines()):
        show("" if number else "refused", line)
    print()


def run(args: argparse.Namespace) -> int:
    from cubin_dispatch._api.explain.answer import explain  # imports torch

    names = ["config", "sm_count", "tensor_parallel"]
    names += [field.name for field in dataclasses.fields(Question)]
    result = explain(args.arch, **{name: getattr(args, name) for name in names})
    if args.json:
        gpu = {"arch": result.arch, "sm_count": result.sm_count}
        calls = list(map(_report, result.calls))
        output.print_json({**gpu, "calls": calls, "remedies": result.remedies})
    else:
        for answer in result.calls:
            _show(answer)
    if result.remedies:
        output.tell("Every call has a kernel with any one of these lines of flags:")
    for remedy in result.remedies:
        output.tell("  " + " ".join(f"--{k.replace('_', '-')} {v}" for k, v in remedy.items()))
    if args.lock and result:
        result.write_lock(args.lock)
        counts = (f"{output.format_files(len(x))} of {m.name}" for m, x in result._uses.items())
        output.tell(f"{args.lock} now lists {' and '.join(counts)} for this.")
    elif args.lock:
        output.tell(f"{args.lock} was not written, since some calls have no kernel.")
    return 0 if result else 1
