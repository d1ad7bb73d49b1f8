"""The models and settings whose logprobs are checked."""

from typing import Any, NamedTuple

REAL = "real"  # in place of a model type: the user's own model


class Case(NamedTuple):
    model_type: str
    options: dict[str, Any] = {}  # noqa: RUF012
    features: dict[str, Any] = {}  # noqa: RUF012 (options that leave the right answer as it is)
    has_fp8_output: bool = False
    is_invariant: bool = False
    is_served: bool = False

    def for_peers(self) -> "Case":
        """Cases that differ only in how our back end is run have the same yardstick."""
        return self._replace(features={}, is_invariant=False, is_served=False)


_FP8 = {"kv_cache_dtype": "fp8"}
_DRAFTS = {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 2}}
_FULL_GRAPHS = {"compilation_config": {"cudagraph_mode": "FULL"}}
_FUSED = {"compilation_config": {"pass_config": {"fuse_attn_quant": True}}}
# An FP8 indexer picks other keys than transformers does near the cut, so only a few are left out.
_SPARSE = {"max_model_len": 2304}
_SLEEP = {"enable_sleep_mode": True}
_WHISPER = {"max_model_len": 448, "max_num_batched_tokens": 4096, "skip_tokenizer_init": False}

CASES = {
    "served": Case("qwen3", is_served=True),
    "llama": Case("llama"),
    "gemma2": Case("gemma2"),
    "gemma4": Case("gemma4_text"),
    "gpt-oss": Case("gpt_oss"),
    "bloom": Case("bloom"),
    "deepseek-v3": Case("deepseek_v3"),
    "deepseek-v3.2": Case("deepseek_v32", _SPARSE),
    "modernbert": Case("modernbert", {"runner": "pooling", "max_num_batched_tokens": 4096}),
    "whisper": Case("whisper", _WHISPER),
    "real-weights": Case(REAL),
    "fp8-cache": Case("qwen3", _FP8),
    "fp8-mla": Case("deepseek_v3", _FP8),
    "fp8-sparse": Case("deepseek_v32", _SPARSE | {"kv_cache_dtype": "fp8_ds_mla"}),
    "fp8-output": Case("qwen3", features=_FUSED, has_fp8_output=True),
    "drafts": Case("qwen3", features=_DRAFTS),
    "full-graphs": Case("qwen3", features=_FULL_GRAPHS),
    "sleep": Case("qwen3", features=_SLEEP),
    "reload": Case("gpt_oss", features=_SLEEP | {"load_format": "dummy"}),
    "batch-invariant": Case("qwen3", is_invariant=True),
}
