"""A *feature* is a field of a problem that has a default. A kernel lists those that it honours.

Any other must be at its default, so a new field is refused everywhere until a kernel lists it.
"""

from collections.abc import Collection, Iterator

from cubin_dispatch._core.problem import AttentionProblem, Operand

# Permissions and hints, which a kernel that is exact and balances its own work may ignore.
HINTS = frozenset(
    ("max_kv_len", "skip_softmax", "has_empty_rows", "counters", "paged_kv_offsets")
) | {"o_sf_scale_passthrough", "follows_flashinfer", "v_starts_at_k", "shared_prefixes"}

_DEFAULTS = {name: x for name, x in AttentionProblem._field_defaults.items() if name != "spelling"}
_ARGUMENTS = {
    "kv_scales": "kv_cache_sf",
    "out_scales": "o_sf_scale",
    "sage": "sage_attn_sfs",
}


def unhonoured(problem: AttentionProblem, honours: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each feature that is asked for beyond those, and the caller's name for its argument."""
    for feature, default in _DEFAULTS.items():
        if feature not in honours and (value := getattr(problem, feature)) != default:
            if feature == "alibi" and problem.alibi_slopes:
                continue  # they are named next
            if feature == "input_scales":
                value = next(scale.source for scale in value if scale)
            if feature == "input_scales" or isinstance(value, Operand):
                yield feature, value.name
            else:
                name = _ARGUMENTS.get(feature) or problem.argument_name(feature)
                yield feature, f"{name}=False" if value is False else name
