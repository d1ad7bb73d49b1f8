"""Whole models against eager attention. tests/gpu runs these again, on the kernels."""

import pytest
import torch
import transformers

from cubin_dispatch._integrations.transformers.release import RELEASE
from tests.integrations.transformers.models import VOCABULARY, WINDOW

DECODERS = ["llama", "gemma2", "gemma4_text", "gpt_oss"]


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("kind", [*DECODERS, "llama4_text"])
def test_a_forward_pass(bench, kind, padding):
    ours, eager = bench.pair(kind)
    batch = bench.batch(padding, length=21 if bench.device == "cpu" else 300)
    bench.check(ours(**batch).logits, eager(**batch).logits, batch["attention_mask"])


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("padding", "length"), [("none", 9), ("left", 9), ("left", 21), ("right", 21), ("holes", 21)]
)
@pytest.mark.parametrize("kind", [*DECODERS, "mistral"])
def test_generation(bench, kind, padding, length, cache):
    batch = bench.batch(padding, length)
    bench.check_generation(
        *bench.pair(kind), batch, cache_implementation=cache, disable_compile=True
    )


@pytest.mark.parametrize("padding", ["none", "left"])
def test_generation_across_the_edge_of_a_chunk(bench, padding):
    bench.check_generation(*bench.pair("llama4_text"), bench.batch(padding))


@pytest.mark.slow
@pytest.mark.parametrize("padding", [None, "none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_chunks_of_any_size_over_a_cache(bench, kind, cache, padding):
    ours, eager = bench.pair(kind)
    ids, keep = bench.batch(padding or "none", length=60).values()
    past = transformers.DynamicCache(config=ours.config)
    if cache == "static":
        past = transformers.StaticCache(ours.config, max_cache_len=77)
    got, start = [], 0
    for size in (5, 1, 3, 7, 40, 1, 3):
        mask = keep[:, : start + size] if padding else None
        got.append(ours(ids[:, start : start + size], mask, past_key_values=past).logits)
        start += size
    bench.check(torch.cat(got, 1), eager(ids, keep).logits, keep)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*DECODERS, "mistral"])
def test_continuous_batching(bench, kind, attention="cubin_dispatch", **options):
    if kind == "gemma4_text" and RELEASE < (5, 27):
        pytest.skip("earlier paged caches cannot hold layers of different shapes")
    ours, eager = bench.pair(kind, attention=attention)
    generator = torch.Generator().manual_seed(0)
    lengths = (3, 70, WINDOW, 1, 25)
    prompts = [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]
    batching = transformers.ContinuousBatchingConfig(
        block_size=16, num_blocks=64, max_batch_tokens=48, return_logprobs=True, **options
    )
    generation = transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1)
    results = ours.generate_batch(prompts, generation, batching, progress_bar=False).values()

    assert sorted(result.prompt_ids for result in results) == sorted(prompts)
    for result in results:
        assert len(result.generated_tokens) == 8, result.error
        ids = torch.tensor(result.prompt_ids + result.generated_tokens, device=bench.device)
        want = eager(ids[None, :-1]).logits[0, -8:].log_softmax(-1).cpu()
        chosen = want[range(8), result.generated_tokens]
        assert (want.amax(-1) - chosen).max() < 4 * bench.tolerance
        assert (torch.tensor(result.logprobs) - chosen).abs().max() < 4 * bench.tolerance
    if attention == "cubin_dispatch":  # the model serves ordinary calls again
        batch = bench.batch("left")
        bench.check(ours(**batch).logits, eager(**batch).logits, batch["attention_mask"])


@pytest.mark.skipif(RELEASE < (5, 25), reason="earlier paged caches hold no latents")
def test_continuous_batching_with_latent_attention(bench):
    test_continuous_batching(bench, "deepseek_v3")


@pytest.mark.filterwarnings("ignore:The `paged")
def test_continuous_batching_under_the_paged_name(bench):
    test_continuous_batching(bench, "gemma2", "paged|cubin_dispatch")


@pytest.mark.parametrize("given", ["position_ids", "offsets too", "offsets and a cache"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_packed_sequences(bench, kind, given):
    ours, eager = bench.pair(kind)
    lengths = [17, 1, 4, 20]
    ids = bench.batch("none", sum(lengths), rows=1)["input_ids"]
    positions = torch.cat([torch.arange(n) for n in lengths])[None].to(bench.device)
    packing = {"position_ids": positions, "use_cache": "cache" in given}
    if "offsets" in given:
        offsets = torch.tensor([0, *lengths], device=bench.device).cumsum(0)
        packing |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        packing |= {"max_length_q": 20, "max_length_k": 20}
    want = torch.cat([eager(part).logits for part in ids.split(lengths, 1)], 1)
    bench.check(ours(ids, **packing).logits, want)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kind", ["gemma2", "llama4_text"])
def test_sequences_packed_into_several_rows(bench, kind, causal):
    ours, eager = bench.pair(kind)
    ids = bench.batch("none", 30)["input_ids"]
    positions = (torch.arange(30) % torch.tensor([[30], [7], [16]])).to(bench.device)
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False, "is_causal": causal}
    bench.check(ours(**inputs).logits, eager(**inputs).logits)


@pytest.mark.parametrize("hidden", [False, -torch.inf, -1e4])
@pytest.mark.parametrize("shape", [(3, 1, 21, 21), (1, 1, 21, 21), (3, 1, 1, 21)])
def test_a_callers_mask_replaces_causality_and_the_window(bench, shape, hidden):
    ours, eager = bench.pair("gemma2")
    ids = bench.batch("none")["input_ids"]
    visible = (torch.rand(shape) < 0.5).to(bench.device)
    bias = torch.where(visible, 0.0, hidden or -torch.inf)
    mask = visible if hidden is False else bias.to(bench.dtype)
    bench.check(ours(ids, mask).logits, eager(ids, bias).logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_callers_mask_may_be_rewritten_between_steps(bench, mode):
    ours, eager = bench.pair("llama")
    ids, got = bench.batch("none", 5)["input_ids"], []
    with mode():
        past = transformers.StaticCache(ours.config, max_cache_len=8)
        mask = torch.zeros(3, 1, 1, 8, dtype=torch.bool, device=bench.device)
        for step in range(5):
            mask[..., step] = True
            got.append(ours(ids[:, step, None], mask, past_key_values=past).logits)
        bench.check(torch.cat(got, 1), eager(ids).logits)


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_models_overlay(bench, padding):
    """Gemma 3 lets the tokens of an image see one another in this way."""
    ours, eager = bench.pair("llama")
    ids, keep = bench.batch(padding).values()
    blocks = torch.tensor([-1] * 8 + [0] * 6 + [-1] * 2 + [1] * 5, device=bench.device).repeat(3, 1)

    def logits(model):
        embeddings = model.get_input_embeddings()(ids)
        mask = transformers.masking_utils.create_causal_mask(
            model.config, embeddings, keep, None, block_sequence_ids=blocks,
            and_mask_function=lambda row, head, query, key: (key != 15) | (query == 15),
        )  # fmt: skip
        return model(ids, mask).logits

    bench.check(logits(ours), logits(eager), keep)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_generation_with_layers_that_share_a_cache(bench, padding, cache):
    pair = bench.pair("gemma4_text", num_kv_shared_layers=2)
    batch = bench.batch(padding)
    bench.check_generation(*pair, batch, cache_implementation=cache, disable_compile=True)


@pytest.mark.parametrize("kept", [1, 9, 99])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_layers_that_share_a_cache_may_take_only_the_last_tokens(bench, packed, causal, kept):
    ours, eager = bench.pair("gemma4_text", num_kv_shared_layers=2)
    inputs = {"input_ids": bench.batch("none", 30)["input_ids"], "is_causal": causal}
    if packed:
        positions = torch.arange(30) % torch.tensor([[30], [7], [16]])
        inputs |= {"position_ids": positions.to(bench.device), "use_cache": False}
    bench.check(ours(**inputs, logits_to_keep=kept).logits, eager(**inputs).logits[:, -kept:])


def test_gemma_4_with_an_image_and_layers_that_share_a_cache(bench):
    ours, eager = bench.pair("gemma4", "AutoModelForImageTextToText")
    batch = bench.batch("left", length=40)
    is_image = (torch.arange(40, device=bench.device) // 9 == 3).expand(3, -1)
    batch["input_ids"] = batch["input_ids"].masked_fill(is_image, ours.config.image_token_id)
    batch["mm_token_type_ids"] = is_image.long()
    patches = torch.cartesian_prod(torch.arange(6), torch.arange(6))
    batch["image_position_ids"] = patches.expand(3, -1, -1).to(bench.device)
    batch["pixel_values"] = torch.rand(3, 36, 3 * 4 * 4).to(bench.device)
    want = eager(**batch).logits
    bench.check(ours(**batch).logits, want, batch["attention_mask"])
    bench.check(ours(**batch, logits_to_keep=7).logits, want[:, -7:])


@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_decoder_without_causality(bench, padding):
    ours, eager = bench.pair("llama")
    batch = {**bench.batch(padding), "is_causal": False}
    bench.check(ours(**batch).logits, eager(**batch).logits)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_an_encoder(bench, kind, padding):
    ours, eager = bench.pair(kind, "AutoModel")
    batch = bench.batch(padding)
    bench.check(ours(**batch)[0], eager(**batch)[0], batch["attention_mask"])


def test_a_vision_encoder_with_no_mask_and_an_odd_head_dim(bench):
    ours, eager = bench.pair("siglip_vision_model", "AutoModel")
    pixels = torch.randn(2, 3, 48, 48).to(bench.device, bench.dtype)
    bench.check(ours(pixels)[0], eager(pixels.float())[0])


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "right"])
def test_cross_attention(bench, padding, cache):
    ours, eager = bench.pair("bart", "AutoModelForSeq2SeqLM")
    batch = bench.batch(padding)
    result = ours.generate(
        **batch, max_new_tokens=5, output_logits=True, return_dict_in_generate=True,
        cache_implementation=cache, disable_compile=True,
    )  # fmt: skip
    batch["decoder_input_ids"] = result.sequences[:, :-1]
    want = eager(**batch).logits
    bench.check(torch.stack(result.logits, 1), want)
    bench.check(ours(**batch).logits, want)
