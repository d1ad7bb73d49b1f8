"""From a decode call's arguments to an AttentionProblem."""

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._core.problem import AttentionProblem, Operand, Phase
from cubin_dispatch._core.sizes import larger
from cubin_dispatch._ops.attention import AttentionCall, attention_results, paged_varying_axes
from cubin_dispatch._ops.block_scales import describe_nvfp4
from cubin_dispatch._ops.checks import (
    BIT_DTYPES,
    FLOAT_DTYPES,
    fold_leading_axes,
    one_of,
    require_shape,
)
from cubin_dispatch._ops.input_scales import describe_input_scales
from cubin_dispatch._ops.signature import Arguments, Operation


def describe_draft_mask(call: AttentionCall, tokens: int, q_len: int) -> Operand | None:
    """[tokens, words], from that or from [requests, q_len, words]."""
    if (mask := call.optional("draft_mask", BIT_DTYPES)) is None:
        return None
    words = 2 * -(-q_len // 32)
    if len(mask.shape) == 3:
        requests = larger(mask.shape[0], tokens // q_len)
        require_shape(mask, (requests, q_len, words), "a bit for each pair of draft tokens")
        mask = fold_leading_axes(mask)
    rows = larger(mask.shape[0] if mask.shape else 0, tokens)
    require_shape(mask, (rows, words), "a bit for each pair of draft tokens")
    one_of(call.name("causal"), call.given.causal, (False, True))
    if not call.given.causal:
        raise InvalidArgumentError(
            f"{mask.name} says which draft tokens each one sees, and so does "
            f"{call.name('causal')}=False. Leave one out."
        )
    return mask


def describe_decode(given: Arguments) -> AttentionProblem:
    call = AttentionCall(given)
    query = call.operand("query", FLOAT_DTYPES, "tokens, heads, head_dim")
    key, value = call.paged_cache(query)
    batch_size, q_len, q_offsets = call.requests(query, given.q_len)
    draft_mask = describe_draft_mask(call, query.shape[0], q_len)
    one_of("shared_prefixes", given.shared_prefixes, (False, True))
    return call.problem(
        Phase.DECODE,
        query,
        value,
        batch_size,
        key=key,
        max_q_len=q_len,
        q_offsets=q_offsets,
        **call.pages(batch_size),
        kv_lens=call.kv_lens(batch_size),
        draft_mask=draft_mask,
        input_scales=describe_input_scales(call, query, key),
        shared_prefixes=bool(given.shared_prefixes),
        **describe_nvfp4(call, query, key, value),
    )


DECODE = Operation("decode", describe_decode, attention_results, paged_varying_axes)
