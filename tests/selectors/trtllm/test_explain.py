import json

import pytest

import cubin_dispatch
from cubin_dispatch._cli import main
from tests.selectors.trtllm.calls import CONTEXT, DECODE, context_call, decode_call
from tests.support import fake_driver

LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
GEMMA = {
    "torch_dtype": "float16",
    "text_config": {
        "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "hidden_size": 3584,
        "sliding_window": 1024, "layer_types": ["sliding_attention", "full_attention"] * 3,
    },
}  # fmt: skip
DEEPSEEK = {
    "num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128, "v_head_dim": 128, "index_topk": 2048,
}  # fmt: skip


@pytest.fixture
def explain(capsys, tmp_path):
    def run(*flags, config=None, status=0):
        if config is not None:
            (tmp_path / "config.json").write_text(json.dumps(config))
            flags += ("--config", tmp_path)
        assert main(["explain", *map(str, flags)]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out)["calls"] if "--json" in flags else printed.out + printed.err

    return run


@pytest.mark.parametrize(("arch", "kernel"), [("sm_90", "decode_bf16"), ("sm_103", "fmhaSm10")])
def test_shows_the_key_the_kernel_and_the_launch(explain, arch, kernel):
    printed = explain("--arch", arch, "--window", 128)
    assert all(part in printed for part in ("mask=window", f"kernel  {kernel}", "launch  grid"))


def test_says_why_there_is_none_and_what_is_near(explain):
    printed = explain("--arch", "sm_100", "--page-size", 8, status=1)
    assert "no sm_100 decode kernel" in printed and "page size of kv_cache[0]: 16 or 32" in printed
    assert "Pad it to 80" in explain("--arch", "sm_90", "--head-dim", 76, status=1)


def test_nvfp4(explain):
    for flag, part in (("--kv-dtype", "KvE2m1"), ("--out-dtype", "OE2m1")):
        assert part in explain("--arch", "sm_100", "--dtype", "e4m3", flag, "nvfp4")


def test_a_config_gives_a_call_for_each_phase_and_kind_of_layer(explain):
    calls = explain("--arch", "sm_100", "--json", "--tensor-parallel", 16, config=GEMMA)
    keys = [answer["launches"][0]["key_fields"] for answer in calls]
    assert [(key["kind"], key["mask"]) for key in keys] == [
        (kind, mask) for kind in ("swap", "context") for mask in ("window", "causal")
    ]
    wanted = {"heads": 1, "kv_heads": 1, "head_dim": 256, "dtype": "fp16"}
    assert all(wanted.items() <= answer["call"].items() for answer in calls)


def test_an_mla_config(explain):
    calls = explain("--arch", "sm_100", "--json", config=DEEPSEEK)
    parts = ("HQk576HV512", "Sparse", "HQk192HV128SeparateQkvCausal", "SeparateQkvDense")
    assert all(x in answer["launches"][0]["kernel"] for x, answer in zip(parts, calls, strict=True))


@pytest.mark.parametrize(
    ("flags", "config", "complaint"),
    [
        (["--arch", "sm_120"], None, "sm_90, sm_100, sm_103"),
        (["--arch", "sm_100", "--tensor-parallel", 3], LLAMA, "parallelism of 3"),
        (["--arch", "sm_100", "--top-k", 64], None, "the phase mla"),
        (["--arch", "sm_100"], {"hidden_size": 8}, "num_attention_heads"),
        (["--arch", "sm_100"], {**LLAMA, "head_dim": "128"}, "head_dim"),
        (["--arch", "sm_100"], [1], "not a JSON object"),
        (["--arch", "sm_100"], {**LLAMA, "attn_logit_softcapping": 50.0}, "soft_cap"),
    ],
)
def test_bad_questions(explain, flags, config, complaint):
    assert complaint in explain(*flags, config=config, status=1)


def test_a_models_lock_is_enough_to_serve_it_offline(explain, driver, tmp_path, monkeypatch):
    explain("--arch", "sm_100", "--lock", lock := tmp_path / "llama.lock", config=LLAMA)
    monkeypatch.setenv("CUBIN_DISPATCH_CACHE", str(cache := tmp_path / "cache"))
    assert main(["get", "--lock", str(lock)]) == 0
    assert sum(path.stat().st_size for path in cache.rglob("fmha*.cubin")) < 2e6

    monkeypatch.delenv("CUBIN_DISPATCH_MIRRORS")
    fake_driver.forget_everything()
    driver.capability, driver.sm_count = (10, 0), 148
    CONTEXT(**context_call(), return_lse=True)
    for driver.max_active_clusters, batch in ((0, 1), (148, 2), (148, 100)):
        for q_len in (1, 3, 8, 16, 40):
            DECODE(**decode_call(batch=batch, q_len=q_len))
    assert len(driver.modules) > 10


def files_of(lock):
    return [name for bundle in json.loads(lock.read_text())["bundles"] for name in bundle["files"]]


def test_gemma_4s_lock_has_both_head_dims(explain, tmp_path):
    config = {"model_type": "gemma4", "text_config": {"global_head_dim": 512}}
    explain("--arch", "sm_100", "--lock", lock := tmp_path / "gemma.lock", config=config)
    for width in ("H256", "H512"):
        for phase in ("Context", "ForGen"):
            assert any(width in name and phase in name for name in files_of(lock))


@pytest.mark.parametrize("config", [LLAMA, DEEPSEEK])
def test_an_fp8_cache_gets_the_flags_that_work_and_no_partial_lock(explain, tmp_path, config):
    flags = ("--arch", "sm_100", "--kv-dtype", "e4m3", "--lock", lock := tmp_path / "fp8.lock")
    printed = explain(*flags, config=config, status=1)
    assert "the dtype of query: e4m3" in printed and "was not written" in printed
    assert not lock.exists()
    remedy = "--dtype e4m3 --kv-dtype e4m3 --out-dtype bf16"
    assert f"lines of flags:\n  {remedy}\n" in printed
    explain("--arch", "sm_100", "--lock", lock, *remedy.split(), config=config)
    cubins = [name for name in files_of(lock) if name.startswith("fmha")]
    assert all("QkvE4m3OBfloat16" in name for name in cubins)
    assert {"Context" in name for name in cubins} == {True, False}


def test_phases_of_different_types_add_up_in_one_lock(explain, tmp_path):
    flags = ("--arch", "sm_100", "--lock", lock := tmp_path / "fp8.lock")
    explain(*flags, "--phase", "mla", "--dtype", "e4m3", config=DEEPSEEK)
    explain(*flags, "--phase", "ragged", config=DEEPSEEK)
    cubins = [name for name in files_of(lock) if name.startswith("fmha")]
    assert {("Context" in x, "QkvE4m3" in x) for x in cubins} == {(True, False), (False, True)}


def test_a_remedy_may_change_both_types_and_pages():
    result = cubin_dispatch.explain("sm_100", phase="prefill", kv_dtype="e4m3", page_size=8)
    wanted = {"dtype": "e4m3", "kv_dtype": "e4m3", "out_dtype": "bf16", "page_size": 16}
    assert result.remedies[0] == wanted
