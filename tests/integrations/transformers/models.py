"""Tiny models with random weights, each beside a float32 twin that uses eager attention."""

import copy
from dataclasses import dataclass

import torch
import transformers

import cubin_dispatch
from cubin_dispatch._ops.reference import relative_error

VOCABULARY = 96
WINDOW = 12

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,  # so that each kind of layer comes again
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.15,  # large enough for peaked attention, in which a wrong key shows
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_ENCODER = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64}
_ENCODER |= {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.15}
# Every expert is used, so that rounding cannot change the routing.
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
_BOTH_SIDES = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
_GEMMA_4 = {
    **_DECODER,
    **{"head_dim": 256, "global_head_dim": 512, "sliding_window": WINDOW},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    **{"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 64},
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}

CONFIGS = {
    "llama": {**_DECODER, "head_dim": 128},
    "mistral": {**_DECODER, "sliding_window": WINDOW},
    "gemma2": {
        **_DECODER,
        "head_dim": 256,
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 144,
    },
    "gemma4_text": _GEMMA_4,
    "gemma4": {
        "text_config": {
            **_GEMMA_4,
            **{"use_bidirectional_attention": "vision", "num_kv_shared_layers": 2},
        },
        "vision_config": {
            **{key: _DECODER[key] for key in ("hidden_size", "intermediate_size")},
            **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2},
            **{"head_dim": 72, "patch_size": 4, "pooling_kernel_size": 2},
        },
        "image_token_id": 2,
    },
    "gpt_oss": {**_DECODER, **_EXPERTS, "sliding_window": WINDOW},
    "llama4_text": {
        **_DECODER,
        "attention_chunk_size": WINDOW,
        "no_rope_layers": [1, 0, 1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 64,
    },
    "deepseek_v3": {
        **_DECODER,
        **{"num_key_value_heads": 4, "first_k_dense_replace": 4},
        **{"q_lora_rank": 32, "kv_lora_rank": 32},
    },
    "bert": _ENCODER,
    "modernbert": {
        **_ENCODER,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        **{"cls_token_id": 0, "sep_token_id": 0, "local_attention": 8},
    },
    "bart": {
        **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in _BOTH_SIDES.items()},
        **{"vocab_size": VOCABULARY, "d_model": 64, "init_std": 0.15},
        **{"eos_token_id": None, "forced_eos_token_id": None},
    },
    "siglip_vision_model": {**_ENCODER, "hidden_size": 144, "image_size": 48, "patch_size": 8},
}


@dataclass
class Bench:
    device: str
    dtype: torch.dtype
    tolerance: float  # relative, for each token

    def pair(self, kind, auto="AutoModelForCausalLM", attention="cubin_dispatch", **changes):
        cubin_dispatch.register_transformers()
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **{**CONFIGS.get(kind, {}), **changes})
        build = getattr(transformers, auto).from_config
        ours = build(copy.deepcopy(config), attn_implementation=attention, dtype=self.dtype)
        for name, parameter in ours.named_parameters():
            if name.endswith("sinks"):
                torch.nn.init.normal_(parameter, 2.0, 1.0)
            elif kind.startswith("gemma4") and name.endswith("k_norm.weight"):
                parameter.data.fill_(2 * len(parameter) ** -0.5)  # nothing else scales its logits
        eager = build(config, attn_implementation="eager", dtype=torch.float32)
        eager.load_state_dict(ours.state_dict())
        return ours.to(self.device).eval(), eager.to(self.device).eval()

    def batch(self, padding, length=21, rows=3):
        """Token ids and their mask. The first row is never padded."""
        generator = torch.Generator().manual_seed(length)
        ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
        place, pads = torch.arange(length), torch.arange(rows)[:, None] * (length - 2) // rows
        keep = {
            "none": torch.ones(rows, length, dtype=torch.bool),
            "left": place >= pads,
            "right": place < length - pads,
            "holes": (place % 3 != 1) | (place > pads),
        }[padding]
        return {"input_ids": ids.to(self.device), "attention_mask": keep.long().to(self.device)}

    def check(self, got, want, keep=None):
        """Compares token by token, so that one wrong token cannot hide among many."""
        assert got.shape == want.shape and got.isfinite().all()
        if keep is not None:
            got, want = got[keep.bool()], want[keep.bool()]
        tokens = zip(got.flatten(0, -2).cpu(), want.flatten(0, -2).cpu(), strict=True)
        worst = max(relative_error(*pair) for pair in tokens)
        assert worst < self.tolerance, f"a token is off by {worst:.1e}"

    def check_generation(self, ours, eager, batch, steps=6, **options):
        """Each step's logits against one eager pass, without a cache, over what was generated."""
        result = ours.generate(
            **batch, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True,
            **options,
        )  # fmt: skip
        keep = torch.nn.functional.pad(batch["attention_mask"], (0, steps - 1), value=1)
        positions = (keep.cumsum(1) - 1) * keep
        if not batch["attention_mask"][:, -1].all():  # generate counts on from the last position
            positions[:, 1 - steps :] = positions[:, -steps, None] + torch.arange(1, steps).to(keep)
        want = eager(result.sequences[:, :-1], keep, positions, use_cache=False).logits[:, -steps:]
        self.check(torch.stack(result.logits, 1), want, keep[:, -steps:])


def heads(rows=2, q_len=5, kv_len=5, dtype=torch.float32):
    shapes = (rows, 4, q_len, 16), (rows, 2, kv_len, 16), (rows, 2, kv_len, 16)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def check(got, query, key, value, visible):
    want = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, visible, enable_gqa=True
    )
    torch.testing.assert_close(got[0], want.transpose(1, 2), atol=1e-5, rtol=0)
