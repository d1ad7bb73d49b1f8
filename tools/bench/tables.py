"""Markdown of one run's results."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

from tools.bench.results import (
    BASELINE_PREFIX,
    KINDS,
    OURS,
    OURS_FIRST_LAYER,
    OURS_INVARIANT,
    OURS_NO_PDL,
    OURS_SHARING,
    OURS_WRAPPER,
    PEER_LABELS,
    STEP_KINDS,
    Measurement,
    Results,
    is_ours,
)

HOST_LABELS = {
    "host-decode": {
        OURS: "`cubin_dispatch.decode`",
        "ours-plan": "`plan.run`, with a held plan",
        "ours-trtllm": "`trtllm_batch_decode_with_kv_cache`",
        "ours-growing": "The same, while `max_seq_len` grows and 80 layers' caches alternate",
        OURS_WRAPPER: "`BatchDecodeWithPagedKVCacheWrapper.run`",
    },
    "host-plan-decode": {OURS_WRAPPER: "Its `plan`, for 64 requests"},
    "host-paged": {
        OURS: "`cubin_dispatch.prefill`",
        "ours-trtllm": "`trtllm_batch_context_with_kv_cache`",
        OURS_WRAPPER: "`BatchPrefillWithPagedKVCacheWrapper.run`",
    },
    "host-plan-prefill": {OURS_WRAPPER: "Its `plan`, for 8 requests"},
    "host-ragged": {
        OURS: "`cubin_dispatch.prefill_ragged`",
        "ours-trtllm": "`trtllm_ragged_attention_deepseek`",
        "ours-fmha-v2": "`trtllm_fmha_v2_prefill`",
        "ours-single": "`single_prefill_with_kv_cache`, which also allocates its output",
        OURS_WRAPPER: "`BatchPrefillWithRaggedKVCacheWrapper.run`",
    },
    "host-mla": {
        OURS: "`cubin_dispatch.mla_decode`",
        "ours-trtllm": "`trtllm_batch_decode_with_kv_cache_mla`",
    },
}
STEP_LABELS = {
    "host-steps-decode": "`cubin_dispatch.decode`",
    "host-steps-prefill": "`cubin_dispatch.prefill`",
    "host-steps-mla": "`cubin_dispatch.mla_decode`",
}
STEP_COLUMNS = {
    "ours-new-sizes": "With sizes never seen (µs)",
    "ours-whole-steps": "Over the 32 layers of such a step (µs)",
    "ours-longest": "Longest of 100,000 with new sizes (µs)",
}
# The peers' calls that do the job of each of ours.
HOST_COUNTERPARTS = {
    OURS: ("flash-attention-3", "flash-attention-3-planned", "flash-mla"),
    "ours-trtllm": ("flashinfer-xqa",),
    OURS_WRAPPER: ("flashinfer-fa2",),
}


SUSTAINED = "sustained-prefill"
# The groups of workloads that have a mean, and a row in the summary.
SUMMARISED = {**STEP_KINDS, **KINDS, SUSTAINED: "Prefill, at the power limit"}
SECOND = "second-"  # before the name of a section that a run on another card fills
NOTABLE_COST = 0.03  # a workload that slows down by less gets no row of its own


def sections(results: Results) -> dict[str, str]:
    """The text that this run has figures for, by the name of its marker in the docs."""
    groups = [group for kind in KINDS for group in (kind, f"extra-{kind}")]
    groups += (SUSTAINED, *STEP_KINDS)
    texts = {
        "setup": setup(results),
        "summary": summary_table(results),
        **{group: speed_table(results, group) for group in groups},
        "invariance": cost_table(results, OURS_INVARIANT, "With batch invariance"),
        "serving-invariance": invariant_steps_table(results),
        "sharing": cost_table(results, OURS_SHARING, "With `shared_prefixes=True`"),
        "wrappers": cost_table(results, OURS_WRAPPER, "Through a wrapper"),
        "host": host_table(results),
        "steps": steps_table(results),
    }
    return {name: text for name, text in texts.items() if text}


def second_sections(results: Results) -> dict[str, str]:
    """The same, for a shorter run on another card."""
    return {SECOND + name: text for name, text in sections(results).items()}


def setup(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    text = f"Measured in a single run on one {results.device}, with {versions}."
    if results.repeated:
        text += (
            f" The exceptions are {len(results.repeated)} workloads that were timed again, with "
            "their peers, on a card of the same model."
        )
    if results.read_gb_per_s:
        text += f" A kernel that only reads reached {results.read_gb_per_s:,.0f} GB/s."
    rates = [f"{rate:,.0f} TFLOP/s in `{dtype}`" for dtype, rate in results.matmul_tflops.items()]
    return f"{text} cuBLAS reached {' and '.join(rates)}." if rates else text


def summary_table(results: Results) -> str:
    """There is no mean unless a peer ran on every workload, since a mean of some could flatter."""
    rows, peers = [], set()
    for kind, title in SUMMARISED.items():
        if not (workloads := results.workloads(kind)):
            continue
        speedups = [speedup for name in workloads if (speedup := results.speedup(name))]
        rows.append(
            [
                title,
                f"{len(speedups)} of {len(workloads)}",
                _number(results.geomean_speedup(workloads), "{:.2f}x"),
                f"{min(speedups):.2f}x to {max(speedups):.2f}x" if speedups else "",
            ]
        )
        peers |= {
            label.split()[0].rstrip(",")
            for peer, label in PEER_LABELS.items()
            if any(results.find(name, peer).microseconds for name in workloads)
        }
    if not peers:
        return f"No other library was timed in the latest run, on one {results.device}."
    names = ", ".join(sorted(peers, key=str.lower)).replace("FA3", "FlashAttention-3")
    caption = (
        f"This is our speedup over the fastest peer on each workload, timed side by side on an "
        f"{results.device}. The peers were {names}."
    )
    return f"{caption}\n\n" + markdown(["", "Workloads compared", "Geometric mean", "Range"], rows)


def speed_table(results: Results, group: str) -> str:
    """Columns that would be empty are left out."""
    workloads = results.workloads(group)

    def column(figure: Callable[[str], float | None], style: str) -> list[str]:
        return [_number(figure(workload), style) for workload in workloads]

    names = (name.removeprefix("extra-").removeprefix("serving-") for name in workloads)
    columns = {"Workload": [f"`{name}`" for name in names]}
    ours = {OURS: "Ours", OURS_NO_PDL: "No PDL", OURS_FIRST_LAYER: "First layer"}
    for name, label in (ours | PEER_LABELS).items():
        rows = [results.find(workload, name) for workload in workloads]
        if is_ours(name) or any(row.microseconds for row in rows):
            columns[f"{label} (µs)"] = [_time(row, results.best_peer(row.workload)) for row in rows]
    if not group.endswith("prefill"):
        columns["Our GB/s"] = column(lambda name: results.find(name).gb_per_s, "{:,.0f}")
    if not group.endswith("decode"):
        columns["Our TFLOP/s"] = column(lambda name: results.find(name).tflops, "{:,.0f}")
    columns["% of roofline"] = column(results.share_of_floor, "{:.0%}")
    columns["Error"] = column(lambda name: results.find(name).error, "{:.1e}")
    speedups = {"Over best peer": OURS, "The same, no PDL": OURS_NO_PDL}
    speedups["The same, first layer"] = OURS_FIRST_LAYER
    for header, name in speedups.items():
        columns[header] = column(partial(results.speedup, implementation=name), "{:.3f}x")

    columns = {header: cells for header, cells in columns.items() if any(cells)}
    rows = list(zip(*columns.values(), strict=True))
    averaged = {"**Geometric mean**": workloads} if group in SUMMARISED else {}
    averaged["**Geometric mean of `mixed-*`**"] = results.workloads(f"{group}-mixed")
    for label, some in averaged.items():
        means = {
            header: _number(results.geomean_speedup(some, name), "**{:.3f}x**")
            for header, name in speedups.items()
        }
        if any(means.values()):
            rows.append([label, *(means.get(header, "") for header in list(columns)[1:])])
    return markdown(list(columns), rows)


def invariant_steps_table(results: Results) -> str:
    """Unsplit FlashAttention-3 is what engines use for batch invariance."""
    rows = []
    for kind, title in STEP_KINDS.items():
        workloads = results.workloads(kind)
        speedups = {
            name.removeprefix("serving-"): ratio
            for name in workloads
            if (ratio := results.time_ratio(name, "flash-attention-3-unsplit", OURS_INVARIANT))
        }
        if speedups:
            lowest = min(speedups, key=speedups.__getitem__)
            is_whole = len(speedups) == len(workloads)
            mean = f"{statistics.geometric_mean(speedups.values()):.2f}x" if is_whole else ""
            count = f"{len(speedups)} of {len(workloads)}"
            rows.append([title, count, mean, f"{speedups[lowest]:.2f}x, on `{lowest}`"])
    table = markdown(["", "Steps compared", "Geometric mean", "Lowest"], rows)
    caption = "This is our speedup with `batch_invariant=True` over FA3 without splits."
    return table and f"{caption}\n\n{table}"


def cost_table(results: Results, variant: str, label: str) -> str:
    """What another way of making the same call adds to its GPU time. Small costs are summed up."""
    rows, small = [], []
    for workload in results.workloads(*KINDS, "varied"):
        ratio = results.time_ratio(workload, variant)
        if ratio and ratio - 1 < NOTABLE_COST:
            small.append(ratio - 1)
        elif other := _time(results.find(workload, variant)):
            cost = "" if ratio is None else f"{ratio - 1:+.0%}"
            rows.append([f"`{workload}`", _time(results.find(workload)), other, cost])
    table = markdown(["Workload", "Default (µs)", f"{label} (µs)", "Cost"], rows)
    if not small:
        return table
    return (
        f"{table}\n\n{label}, GPU time changes by {min(small):+.1%} to {max(small):+.1%} on "
        f"{'the other' if rows else 'all'} {len(small)} workloads."
    ).strip()


def _host_time(results: Results, workload: str, name: str) -> str:
    """With the baseline's in brackets, if there is one."""
    time, baseline = (_time(results.find(workload, x)) for x in (name, BASELINE_PREFIX + name))
    return f"{time} ({baseline})" if time and baseline else time


def steps_table(results: Results) -> str:
    rows = [
        [label, *(_host_time(results, workload, name) for name in STEP_COLUMNS)]
        for workload, label in STEP_LABELS.items()
    ]
    return markdown(["Eager call", *STEP_COLUMNS.values()], [row for row in rows if any(row[1:])])


def host_table(results: Results) -> str:
    rows = []
    for workload, labels in HOST_LABELS.items():
        for name, label in labels.items():
            if time := _host_time(results, workload, name):
                peers = (results.find(workload, peer) for peer in HOST_COUNTERPARTS.get(name, ()))
                theirs = [
                    f"{PEER_LABELS[peer.implementation]}: {_time(peer)}"
                    for peer in peers
                    if peer.microseconds
                ]
                rows.append([label, time, "; ".join(theirs)])
    text = markdown(["Eager call", "Host time (µs)", "Peers (µs)"], rows)
    if first := results.find("first-result").microseconds:
        text += (
            "\n\nWith torch and CUDA already up, the first result comes "
            f"{first / 1e6:.3f} s after the import begins."
        )
    if before := results.find("first-result", BASELINE_PREFIX + OURS).microseconds:
        text += (
            f" Times in brackets are the baseline's, whose first result took {before / 1e6:.3f} s."
        )
    return text.strip()


def _time(row: Measurement, best_peer: Measurement | None = None) -> str:
    if row.failure:
        return "failed"
    text = _number(row.microseconds, "{:.1f}")
    return f"**{text}**" if row == best_peer else text


def _number(value: float | None, style: str) -> str:
    return "" if value is None else style.format(value)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    alignment = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignment, *rows))
