"""The scales of Q, K and V: each a number, or a tensor with one element or one for each head."""

import math

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._core.problem import Operand, Scale
from cubin_dispatch._ops.call import Call
from cubin_dispatch._ops.checks import FLOAT32, TensorLayout


def _input_scale(call: Call, name: str, heads: int) -> Scale | None:
    if (given := getattr(call.given, name)) is None:
        return None
    if not isinstance(given, TensorLayout):
        return call.scale(name)
    scale = call.operand(name, FLOAT32)
    if math.prod(scale.shape) == 1:
        return Scale(scale._replace(shape=(1,), strides=(0,)))
    if scale.shape != (heads,):
        raise InvalidArgumentError(
            f"{scale.name} has shape {list(scale.shape)}, but must hold one element, or be "
            f"[{heads}]: one for each of that tensor's heads."
        )
    return Scale(scale)


def describe_input_scales(call: Call, query: Operand, key: Operand) -> tuple[Scale | None, ...]:
    heads = {"q_scale": query.shape[1], "k_scale": key.shape[1], "v_scale": key.shape[1]}
    return tuple(_input_scale(call, *item) for item in heads.items())
