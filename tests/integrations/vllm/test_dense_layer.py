"""What no small model in the engine reaches, against float64."""

import math
import random

import pytest
import torch
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from cubin_dispatch import UnsupportedProblemError
from cubin_dispatch._integrations.vllm import dense_step
from cubin_dispatch._integrations.vllm.dense_layer import DenseImpl
from cubin_dispatch._ops.reference import attend, relative_error
from cubin_dispatch._torch import dispatch, entry
from tests.integrations.vllm import kernels
from tests.integrations.vllm.layers import NAME, Requests, configured, realistic
from tests.support.calls import counting_traces
from tests.support.emulator import Emulator

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 64, 0.2
PROMPTS, DECODES, MIXED = [20, 1, 33], [1, 1, 1], [1, 0, 7]
SLOPES = [0.7, 0.01, 0.3, 0.1]


@pytest.fixture
def config(model_of, request):
    torch.manual_seed(0)
    with configured(model_of("qwen3"), **getattr(request, "param", {})) as config:
        yield config


fp8_cache = pytest.mark.parametrize("config", [{"kv_cache_dtype": "fp8"}], indirect=True)
SEES_IMAGES = {"hf_overrides": {"is_mm_prefix_lm": True}}
with_images = pytest.mark.parametrize("config", [SEES_IMAGES], indirect=True)


class Conversation(Requests):
    def __init__(self, config, kind=Attention, spec=None, **options):
        options |= {"num_kv_heads": KV_HEADS, "cache_config": config.cache_config, "prefix": NAME}
        super().__init__(kind(HEADS, DIM, SCALE, **options), config, spec)
        self.keys, self.values = ([torch.empty(0, KV_HEADS, DIM)] * 3 for _ in range(2))

    def draw(self, q_lens):
        """Slices of one projection, with three rows of padding."""
        fused = realistic(sum(q_lens) + 3, HEADS + 2 * KV_HEADS, DIM)
        q, k, v = fused.split((HEADS, KV_HEADS, KV_HEADS), 1)
        for held, new in ((self.keys, k), (self.values, v)):
            held[:] = map(torch.cat, zip(held, new[:-3].split(q_lens), strict=True))
        return q, k, v

    def expected(self, q, q_lens, masks=(None,) * 3, **options):
        parts = zip(q[:-3].split(q_lens), self.keys, self.values, masks, strict=True)
        outs = [attend(*qkv, scale=SCALE, mask=mask, **options)[0] for *qkv, mask in parts]
        return torch.cat(outs).flatten(1)

    def image_masks(self, q_lens, images):
        """Of the next step."""
        window = self.layer.sliding_window or math.inf
        for request, (past, count) in enumerate(zip(self.lens, q_lens, strict=True)):
            keys = torch.arange(past + count)
            behind = keys[past:, None] - keys
            mask = (behind >= 0) & (behind < window)
            for first, last in images.get(request, ()) if self.layer.use_mm_prefix else ():
                inside = (first <= keys) & (keys <= last)
                mask |= inside[past:, None] & inside
            yield mask & (behind < window) if self.layer.mm_prefix_clamp_sliding_window else mask

    def error(self, q_lens, fields=None, **options):
        q, k, v = self.draw(q_lens)
        with self.step(q_lens, **(fields or {})):
            out = self.layer(q, k, v)
        return relative_error(out[:-3], self.expected(q, q_lens, **options))


def kinds_launched():
    kinds = {name.partition("_")[0] for name in kernels.launched}
    kernels.launched.clear()
    return kinds


def test_a_window_counts_the_tokens_own_key_and_logits_are_capped(config):
    talk = Conversation(config, per_layer_sliding_window=4, logits_soft_cap=2.0)
    for q_lens in (PROMPTS, DECODES, MIXED):
        assert talk.error(q_lens, window_left=3, soft_cap=2.0) < 4e-3


def test_sinks_in_the_models_dtype_follow_a_reload(config):
    sinks = torch.nn.Parameter(torch.arange(HEADS) + 1.0)
    talk = Conversation(config, sinks=sinks)
    assert sinks.dtype == torch.bfloat16
    for q_lens in (PROMPTS, DECODES, MIXED):
        assert talk.error(q_lens, sinks=sinks) < 4e-3
        sinks.add_(2)


@fp8_cache
@pytest.mark.parametrize("count", [1, KV_HEADS])
def test_an_fp8_cache_is_read_with_the_layers_scales(config, count):
    talk = Conversation(config)
    talk.layer._k_scale = torch.tensor([0.02, 0.5][:count], dtype=torch.float32)
    talk.layer._v_scale = torch.tensor([0.3, 0.01][:count], dtype=torch.float32)
    assert all(talk.error(q_lens) < 6e-2 for q_lens in (PROMPTS, DECODES, MIXED))


@pytest.mark.parametrize("config", [{"kv_cache_dtype": "fp8_e5m2"}], indirect=True)
def test_an_e5m2_cache_is_read_as_one(config):
    talk = Conversation(config)
    talk.layer._k_scale.fill_(0.001), talk.layer._v_scale.fill_(0.003)  # beyond e4m3's range
    assert all(talk.error(q_lens) < 0.12 for q_lens in (PROMPTS, DECODES, MIXED))


def test_alibi_takes_the_layers_own_slopes(config):
    talk = Conversation(config, alibi_slopes=SLOPES)
    for q_lens in (PROMPTS, DECODES, MIXED):
        assert talk.error(q_lens, alibi=torch.tensor(SLOPES, dtype=torch.float32)) < 4e-3


@with_images
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_layer_sliding_window": 12},
        {"per_layer_sliding_window": 4, "mm_prefix_clamp_sliding_window": True},
        {"use_mm_prefix": False},
    ],
)
def test_an_images_tokens_see_one_another(config, options):
    talk = Conversation(config, **options)
    images = {0: [(15, 19), (0, 11), (12, 14)], 1: [], 2: [(30, 38), (5, 5)]}
    for q_lens in (PROMPTS, DECODES, MIXED):  # the last request's image spans all three
        masks = list(talk.image_masks(q_lens, images))
        assert talk.error(q_lens, {"mm_req_doc_ranges": images}, masks=masks, causal=False) < 4e-3


def test_chunked_attention_is_served_as_shorter_requests(config):
    spec = AttentionSpec(block_size=16, num_kv_heads=KV_HEADS, head_size=DIM, dtype=torch.bfloat16)
    talk = Conversation(config, ChunkedLocalAttention, spec, attention_chunk_size=16)
    assert all(talk.error(q_lens, chunk_size=16) < 4e-3 for q_lens in (PROMPTS, DECODES))


@pytest.mark.parametrize("config", [{}, {"kv_cache_dtype": "fp8"}], indirect=True)
def test_a_fused_fp8_output_is_divided_by_its_scale(config):
    talk, scale = Conversation(config), torch.tensor(0.02, dtype=torch.float32)
    layer = talk.layer
    layer._v_scale.fill_(0.3)
    for q_lens in (PROMPTS, DECODES):
        q, k, v = talk.draw(q_lens)
        out = torch.full_like(q, math.nan).to(torch.float8_e4m3fn)
        talk.step(q_lens)
        layer.impl.do_kv_cache_update(layer, k, v, layer.kv_cache, talk.metadata.slot_mapping)
        layer.impl.forward(layer, q, k, v, layer.kv_cache, talk.metadata, out, scale)
        assert relative_error(out[:-3].float().flatten(1) * scale, talk.expected(q, q_lens)) < 7e-2


both_sides = pytest.mark.parametrize(
    ("window", "mask"), [(None, {}), (2, {"window_left": 1, "window_right": 1})]
)


@both_sides
def test_a_block_of_drafts_sees_to_both_sides(config, window, mask):
    talk = Conversation(config, per_layer_sliding_window=window)
    for q_lens in (PROMPTS, [3, 3, 3], DECODES):
        assert talk.error(q_lens, {"causal": False}, causal=False, **mask) < 4e-3


@both_sides
def test_an_encoder_sees_its_own_request_to_both_sides(config, window, mask):
    spec = AttentionSpec(block_size=16, num_kv_heads=KV_HEADS, head_size=DIM, dtype=torch.bfloat16)
    talk = Conversation(config, EncoderOnlyAttention, spec, per_layer_sliding_window=window)
    assert talk.error(PROMPTS, causal=False, **mask) < 4e-3


def test_cross_attention_reads_the_encoders_tokens_from_the_cache(config):
    talk, encoded = Conversation(config, CrossAttention), [40, 17, 2]
    lens = torch.tensor(encoded, dtype=torch.int32)
    _, k, v = talk.draw(encoded)
    for q_lens in ([3, 1, 5], DECODES):
        q = realistic(sum(q_lens) + 3, HEADS, DIM)
        with talk.step(q_lens, encoder_seq_lens=lens, encoder_seq_lens_cpu=lens.numpy()):
            out = talk.layer(q, k, v)
        assert relative_error(out[:-3], talk.expected(q, q_lens, causal=False)) < 4e-3
        k = v = None


@pytest.mark.parametrize(
    ("config", "images"),
    [({}, {}), (SEES_IMAGES, {0: [(2, 9)], 2: [(34, 38)]})],
    indirect=["config"],
)
def test_a_graph_of_any_batch_follows_the_runners_buffers(config, images, monkeypatch):
    talk = Conversation(config)
    layer, batch = talk.layer, talk.batch([0, 0, 0])
    batch.max_query_len = tokens = sum(PROMPTS) + 3  # as the runner captures mixed batches
    q, out = torch.empty(2, tokens, HEADS, DIM)
    step = talk.builder.build_for_cudagraph_capture(batch)
    monkeypatch.setattr(entry, "run_eagerly", (emulator := Emulator()).run)
    replay = emulator.capture(
        lambda: layer.impl.forward(layer, q, None, None, layer.kv_cache, step, out)
    )
    for q_lens in (PROMPTS, MIXED, DECODES):
        masks = list(talk.image_masks(q_lens, images))
        (new_q, k, v), now = talk.draw(q_lens), talk.batch(q_lens, mm_req_doc_ranges=images)
        now.max_query_len = tokens
        talk.builder.build(0, now)
        layer.impl.do_kv_cache_update(layer, k, v, layer.kv_cache, now.slot_mapping)
        batch.query_start_loc.copy_(now.query_start_loc), batch.seq_lens.copy_(now.seq_lens)
        q[: len(new_q)], out[:] = new_q, math.nan
        replay()
        want = talk.expected(new_q, q_lens, masks, causal=False)
        assert relative_error(out[: sum(q_lens)].flatten(1), want) < 4e-3


@pytest.mark.parametrize(("invariant", "kind"), [("0", "decode"), ("1", "prefill")])
def test_batch_invariance_keeps_every_step_on_one_kernel(config, monkeypatch, invariant, kind):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    talk = Conversation(config)
    assert talk.error(PROMPTS) < 4e-3 and kinds_launched() == {"write", "prefill"}
    assert talk.error(DECODES) < 4e-3 and kinds_launched() == {"write", kind}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kind": EncoderOnlyAttention, "alibi_slopes": SLOPES}, "alibi_slopes"),
        ({"dual_chunk_attention_config": {}}, "dual_chunk_attention_config"),
        ({"kind": CrossAttention, "per_layer_sliding_window": 8}, "window in cross-attention"),
    ],
)
def test_a_layer_that_no_kernel_honours_is_refused_as_it_is_built(config, options, named):
    with pytest.raises(UnsupportedProblemError, match=named):
        Conversation(config, **options)


@pytest.mark.parametrize(
    ("config", "fields", "named"),
    [
        ({}, {"causal": False}, "alibi_slopes"),
        ({}, {"causal": torch.ones(3, dtype=torch.int32)}, "differs among requests"),
        ({}, {"mm_req_doc_ranges": {0: [], 2: [(3, 9)]}}, "declares none"),
        (SEES_IMAGES, {}, "alibi_slopes"),
        (SEES_IMAGES, {"mm_req_doc_ranges": {2: [(3, 11)]}}, "9 image tokens .* window of 8"),
    ],
    indirect=["config"],
)
def test_a_step_that_no_kernel_honours_is_refused_before_attention(config, fields, named):
    talk = Conversation(config, per_layer_sliding_window=8, alibi_slopes=SLOPES)
    with pytest.raises(UnsupportedProblemError, match=named):
        talk.error(PROMPTS, fields)
    # Only the layer knows its slopes, and vLLM writes the cache before it calls that.
    assert kinds_launched() == ({"write"} if named == "alibi_slopes" else set())


@with_images
@pytest.mark.parametrize(
    ("options", "named"), [({"alibi_slopes": SLOPES}, "alibi_slopes"), ({}, "image tokens")]
)
def test_what_needs_positions_is_refused_when_ranks_share_keys(config, monkeypatch, options, named):
    monkeypatch.setattr(DenseImpl, "dcp_world_size", property(lambda _: 2, lambda *_: None), False)
    monkeypatch.setattr(dense_step, "get_dcp_world_size_and_rank", lambda is_sharded: (2, 0))
    with pytest.raises(UnsupportedProblemError, match=f"{named}.* under decode context"):
        Conversation(config, **options)


@fp8_cache
def test_steps_of_new_sizes_are_not_planned_again(config, request, monkeypatch):
    talk = Conversation(config, sinks=torch.zeros(HEADS))
    layer, sizes = talk.layer, random.Random(0)
    steps = [[sizes.randint(1, most) for _ in range(3)] for most in [1, 6] * 10]
    calls = [(talk.draw(x)[0], talk.builder.build(0, talk.batch(x))) for x in steps]
    driver, traces = request.getfixturevalue("driver"), counting_traces(monkeypatch)
    monkeypatch.setattr(entry, "run_eagerly", dispatch.run_eagerly)
    for q, step in calls:
        layer.impl.forward(layer, q, None, None, layer.kv_cache, step, torch.empty(q.shape))
    assert len(driver.launches) == len(steps) and 2 <= len(traces) <= 4
