"""Finds the plan for an eager call. Each microsecond here is paid once a layer."""

from typing import Any

from cubin_dispatch._core.cache import Cache
from cubin_dispatch._ops.signature import Signature
from cubin_dispatch._runtime.target import target_override
from cubin_dispatch._torch.guards import Repeat, never
from cubin_dispatch._torch.plan import Attended, Launch, Plan

_MAX_LAYOUTS = 32  # for one set of options: a model has few kinds of layer
_RECENT = 4  # a warm call tries only so many, since each costs half a microsecond
_PATIENCE = 64  # so that kinds of layer which take turns do not reorder the plans at every call

# By signature and options. A plan goes to the front when it is made, when it is found beyond the
# recent, and when it has often been found behind another.
plans = Cache[tuple[Signature, tuple[Any, ...]], tuple[Plan, ...]](1024)


def _to_front(key: tuple[Signature, tuple[Any, ...]], plan: Plan, known: tuple[Plan, ...]) -> None:
    plan.late_finds = 0
    plans.put(key, (plan, *(x for x in known if x is not plan))[:_MAX_LAYOUTS])


def prepare(signature: Signature, options: tuple[Any, ...], operands: tuple[Any, ...]) -> Launch:
    """Checks the call and loads its kernels, unless an earlier one has."""
    try:
        known = plans.get((signature, options), ()) if target_override.get() is None else None
    except TypeError:  # an option that cannot be hashed
        known = None
    if known is None:
        return Plan(signature, options, operands, is_kept=False).launch
    for plan in known:
        if (sizes := plan.read_sizes(operands)) is not None:
            if plan is not known[0]:
                plan.late_finds += 1
                if plan.late_finds >= _PATIENCE or plan not in known[:_RECENT]:
                    _to_front((signature, options), plan, known)
            return plan.at(sizes, operands)
    # So many layouts suggest that the number of pages or the workspace keeps changing too.
    plan = Plan(signature, options, operands, is_kept=True, pools_vary=len(known) >= 2)
    _to_front((signature, options), plan, known)
    return plan.launch


def run_eagerly(
    signature: Signature, options: tuple[Any, ...], operands: tuple[Any, ...]
) -> Attended:
    try:
        known = plans[signature, options]
    except (KeyError, TypeError):
        known = ()  # planning in here would chain a refusal to this exception
    if known:
        if (repeat := known[0].repeat) is not never:
            if (result := repeat(operands)) is not None:
                return result
        # Its latest sizes were new, so it is a likelier match than any plan behind it.
        elif target_override.get() is None and (sizes := known[0].read_sizes(operands)) is not None:
            return known[0].at(sizes, operands)(operands)
    for plan in known[1:_RECENT]:
        if (result := plan.repeat(operands)) is not None:
            plan.late_finds += 1
            if plan.late_finds >= _PATIENCE:
                _to_front((signature, options), plan, known)
            return result
    return prepare(signature, options, operands)(operands)


def hold(signature: Signature, options: tuple[Any, ...], operands: tuple[Any, ...]) -> Repeat:
    """For a caller that has made this call, and will again with other Q, K, V and results.

    All other operands must stay the very same objects.
    """
    for plan in plans.get((signature, options), ()) if target_override.get() is None else ():
        if (sizes := plan.read_sizes(operands)) is not None:
            return plan.hold(sizes, operands)
    return never
