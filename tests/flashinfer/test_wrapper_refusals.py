"""What the wrappers refuse, and which kernel takes what they do not."""

import pytest
import torch

import cubin_dispatch
from cubin_dispatch import InvalidArgumentError, UnsupportedProblemError, flashinfer
from tests.support.cases import BF16, E4M3, FP16
from tests.support.prefill_cases import E5M2
from tests.support.wrapper_cases import (
    WRAPPERS,
    Batch,
    Blocks,
    flat,
    graph_buffers,
    held_by,
    workspace,
)

REFUSALS = (InvalidArgumentError, UnsupportedProblemError)
every_wrapper = pytest.mark.parametrize("kind", WRAPPERS)


@pytest.fixture(autouse=True)
def launches():
    with cubin_dispatch.dry_run() as recorded:
        yield recorded


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def batch(kind, requests=((4, 20), (3, 40)), **options):
    if kind == "sparse":
        return Blocks(40, 64, 16, 16, device="cpu")
    requests = [(1, kv_len) if kind == "decode" else (q_len, kv_len) for q_len, kv_len in requests]
    return Batch(kind, requests, device="cpu", **options)


ITEMS = {"prefix_len_ptr": ints(10, 30), "token_pos_in_items_ptr": torch.zeros(20).int()}
BAD_PLANS = [
    *((kind, {"num_qo_heads": 0}) for kind in (*WRAPPERS, "sparse")),
    ("paged", {"qo_indptr": ints(0, 5, 4)}),
    ("paged", {"qo_indptr": ints()}),
    ("paged", {"qo_indptr": [0, 4, 7]}),
    ("paged", {"qo_indptr": ints(0, 4, 7).float()}),
    ("paged", {"qo_indptr": ints(0, 4, 7).to("meta")}),
    ("paged", {"paged_kv_indptr": ints(0, 2)}),
    ("paged", {"paged_kv_indptr": ints(0, 20, 60)}),
    ("paged", {"paged_kv_indptr": ints(-1, 1, 4)}),
    ("paged", {"paged_kv_indices": ints(0, 1, 2, 3, 4)[None]}),
    ("paged", {"paged_kv_last_page_len": ints(4, 17)}),
    ("paged", {"paged_kv_last_page_len": ints(4)}),
    ("paged", {"seq_lens": ints(33, 40)}),
    ("paged", {"block_tables": torch.zeros(1, 3).int()}),
    ("paged", {"block_tables": torch.zeros(2, 2).int()}),
    ("paged", {"custom_mask": torch.ones(199, dtype=torch.bool)}),
    ("paged", {"custom_mask": torch.zeros(200)}),
    ("paged", {"custom_mask": torch.ones(2, 4, 40, dtype=torch.bool)}),
    ("ragged", {"custom_mask": torch.ones(7, 60, dtype=torch.bool)}),
    ("paged", {"packed_custom_mask": torch.zeros(24, dtype=torch.uint8)}),
    ("paged", {"custom_mask": torch.ones(200, dtype=torch.bool), **ITEMS}),
    ("paged", {"token_pos_in_items_len": 9, **ITEMS}),
    ("paged", {"token_pos_in_items_len": 11, **ITEMS}),
    ("paged", {"token_pos_in_items_ptr": None, "prefix_len_ptr": ints(10, 30)}),
    ("paged", {"prefix_len_ptr": ints(21, 30), "token_pos_in_items_ptr": ints(0)}),
    ("paged", {"token_pos_in_items_ptr": ints(1 << 16), "prefix_len_ptr": ints(20, 40)}),
    ("paged", {"q_data_type": "int8"}),
    ("paged", {"sm_scale": "0.1"}),
    ("paged", {"fixed_split_size": 1.5}),
    ("ragged", {"kv_indptr": ints(0, 20, 60, 60)}),
    ("ragged", {"kv_indptr": torch.tensor([0, 20, 1 << 31])}),
    ("decode", {"page_size": 0}),
    ("decode", {"q_len_per_req": 0}),
    ("decode", {"last_page_len": ints(-1, 3)}),
    ("sparse", {"N": 65}),
    ("sparse", {"indptr": ints(0, 1)}),
    ("sparse", {"indices": ints(4), "indptr": ints(0, 1, 1, 1)}),
    ("sparse", {"indices": ints(0), "indptr": ints(0, 1, 1, 2)}),
    ("sparse", {"mask": torch.ones(99, 16, 8, dtype=torch.bool)}),
    ("sparse", {"packed_mask": torch.ones(1, dtype=torch.uint8)}),
]


@pytest.mark.parametrize(("kind", "changes"), BAD_PLANS)
def test_a_bad_plan_is_named_and_leaves_the_earlier_one(launches, kind, changes):
    case = batch(kind)
    wrapper, (out, _) = case.planned(), case.poisoned()
    held = [x.clone() for x in held_by(wrapper).values()]
    wrapper.run(*case.tensors, out=out)
    with pytest.raises(REFUSALS, match=rf"\b{next(iter(changes))}\b"):
        wrapper.plan(**case.plan_arguments() | {"sm_scale": 9.0} | changes)
    wrapper.run(*case.tensors, out=out)
    assert bytes(launches[0].params) == bytes(launches[1].params)
    assert all(map(torch.equal, held, held_by(wrapper).values()))


@every_wrapper
@pytest.mark.parametrize(
    ("word", "scales", "options"),
    [
        ("q_scale", (torch.ones(2), 1.0, 1.0), {}),
        ("k_scale", (1.0, torch.ones(8), 1.0), {}),
        ("v_scale", (), {"v_scale": torch.ones(3)}),
        ("v_scale", (), {"v_scale": torch.ones(1, dtype=BF16)}),
        ("k_scale", (), {"k_scale": "1"}),
        ("k_scale.*twice", (None, torch.ones(2)), {"k_scale": torch.ones(2)}),
        ("args", (1.0,) * 4, {}),
        ("o_data_type", (), {"out": torch.empty(7, 8, 128, dtype=FP16)}),
        ("lse", (), {"lse": torch.empty(7, 8, dtype=BF16)}),
    ],
)
def test_a_bad_run_is_named(launches, kind, word, scales, options):
    case = batch(kind)
    with pytest.raises(REFUSALS, match=word):
        case.planned(o_data_type=BF16).run(*case.tensors, *scales, **options)
    assert not launches


@pytest.mark.parametrize("kind", [*WRAPPERS, "sparse"])
def test_run_needs_a_plan_and_all_its_tokens(kind):
    case = batch(kind)
    with pytest.raises(InvalidArgumentError, match="plan first"):
        case.wrapper().run(*case.tensors)
    with pytest.raises(InvalidArgumentError, match=r"q has \d+ tokens"):
        case.planned().run(case.query[:-1], *case.tensors[1:])
    if not case.paged:
        with pytest.raises(InvalidArgumentError, match="k has 59 tokens"):
            case.planned().run(case.query, case.k[:59], case.v[:59])


@pytest.mark.parametrize("kind", [*WRAPPERS, "sparse"])
def test_an_empty_batch_launches_nothing(launches, kind):
    case = batch(kind)
    empty = {
        name: x[: 1 if "indptr" in name else 0]
        for name, x in case.plan_arguments().items()
        if isinstance(x, torch.Tensor)
    }
    wrapper = case.planned(**empty, **{"M": 0} if kind == "sparse" else {})
    assert wrapper.run(case.query[:0], *case.tensors[1:]).shape == (0, 8, 128)
    assert not launches


def test_alibi_does_not_go_with_a_mask():
    case = batch("paged")
    wrapper = case.planned(pos_encoding_mode="ALIBI", custom_mask=flat(case.random_masks()))
    with pytest.raises(UnsupportedProblemError, match=r"pos_encoding_mode.*mask"):
        wrapper.run(*case.tensors)


@pytest.mark.parametrize(
    ("dtype", "planned", "scales", "phase"),
    [
        (E4M3, {}, (0.5, 0.5, torch.ones(1)), "decode"),
        (E4M3, {"fixed_split_size": -1}, (), "decode"),
        (E4M3, {}, (None, torch.ones(2)), "decode"),
        (E5M2, {}, (), "prefill"),
        (BF16, {"pos_encoding_mode": "ALIBI"}, (), "decode"),
    ],
)
def test_decode_takes_prefills_kernel_only_for_what_its_own_lacks(
    launches, dtype, planned, scales, phase
):
    case = batch("decode", dtype=dtype)
    case.planned(**planned).run(*case.tensors, *scales)
    assert launches[0].kernel.startswith(phase) and launches[0].params.page_offsets


@pytest.mark.parametrize(
    ("requests", "planned", "phase"),
    [
        ([(4, 900), (1, 30)], {}, "decode"),
        ([(4, 900), (99, 99)], {}, "prefill"),
        ([(16, 20)] * 200, {}, "prefill"),
        ([(4, 900)], {"causal": False}, "decode"),
        ([(4, 900)], {"disable_split_kv": True}, "prefill"),
        ([(4, 900)], {"custom_mask": torch.ones(3600).bool()}, "prefill"),
    ],
)
def test_prefill_takes_decodes_kernel_for_a_few_short_queries(launches, requests, planned, phase):
    case = batch("paged", requests)
    case.planned(**planned).run(*case.tensors)
    assert launches[0].kernel.startswith(phase)


@every_wrapper
def test_the_attributes_that_vllm_compares(kind):
    wrapper = batch(kind).planned(window_left=31, sm_scale=0.25)
    assert (wrapper._window_left, wrapper._logits_soft_cap, wrapper._sm_scale) == (31, 0.0, 0.25)
    assert wrapper._causal and not wrapper.is_cuda_graph_enabled


@every_wrapper
def test_graph_mode_needs_its_buffers(kind):
    buffers = graph_buffers(kind, 2, "cpu")
    for name in (x for x in buffers if "ind" in x):
        for wrong in (None, buffers[name].long(), buffers[name][::2]):
            with pytest.raises(InvalidArgumentError, match=name):
                WRAPPERS[kind](workspace("cpu"), **buffers | {name: wrong})


@pytest.mark.parametrize(
    ("kind", "first", "requests", "later", "word"),
    [
        *((kind, {}, [(1, 5)], {}, "for 2 requests") for kind in WRAPPERS),
        ("paged", {}, [(4, 9), (4, 9)], {}, "qo_indptr"),
        ("paged", {"uniform_q_len": 4}, [(5, 9), (1, 9)], {}, "qo_indptr"),
        ("ragged", {"max_token_per_sequence": 4}, [(5, 9), (1, 9)], {}, "qo_indptr"),
        ("paged", {}, [(1, 9), (1, 9)], {"custom_mask": torch.ones(18).bool()}, "custom_mask"),
        ("paged", {"custom_mask": torch.ones(200).bool()}, [(1, 9), (1, 9)], {}, "custom_mask"),
        (
            "ragged", {"custom_mask": torch.ones(200).bool()}, [(1, 300), (1, 9)],
            {"custom_mask": torch.ones(309).bool()}, "custom_mask_buf",
        ),
        ("decode", {}, [(1, 9), (1, 9)], {"q_len_per_req": 2}, "q_len_per_req"),
        (
            "decode", {}, [(1, 9), (1, 9)],
            {"indptr": ints(0, 1, 9000), "indices": torch.zeros(9000).int()},
            "paged_kv_indices_buffer",
        ),
    ],
)  # fmt: skip
def test_a_plan_that_a_captured_launch_could_not_follow(kind, first, requests, later, word):
    buffers = graph_buffers(kind, 2, "cpu", mask_bytes=32 * ("custom_mask" in first))
    wrapper = batch(kind).wrapper(**buffers)
    wrapper.plan(**batch(kind).plan_arguments(), **first)
    before = [x.clone() for x in buffers.values() if x is not True]
    with pytest.raises(InvalidArgumentError, match=word):
        wrapper.plan(**batch(kind, requests).plan_arguments() | later)
    assert all(map(torch.equal, before, (x for x in buffers.values() if x is not True)))


@pytest.mark.parametrize("kind", ["paged", "ragged"])
def test_a_mask_buffer_is_not_left_unread(kind):
    """FlashInfer applies whatever the buffer holds, even if the plan has no mask."""
    case = batch(kind)
    wrapper = case.wrapper(**graph_buffers(kind, 2, "cpu", mask_bytes=32))
    with pytest.raises(InvalidArgumentError, match="custom_mask_buf"):
        wrapper.plan(**case.plan_arguments())
    wrapper.plan(**case.plan_arguments(), **ITEMS, token_pos_in_items_len=10)


@pytest.fixture
def on_gpu(monkeypatch):
    """Sends a decode plan down the path that reads nothing."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True), raising=False)


@pytest.mark.usefixtures("on_gpu")
def test_a_negative_last_page_on_the_gpu_gives_a_length_that_means_nan():
    pages = {"indptr": ints(0, 2, 5, 5), "last_page_len": ints(4, -3, -1)}
    kv_lens = held_by(batch("decode").planned(**pages))["kv_lens"]
    assert kv_lens[0] == 20 and kv_lens[1] < 0 and kv_lens[2] == 0


@pytest.mark.usefixtures("on_gpu")
def test_a_blocking_plan_leaves_no_copy_in_flight(monkeypatch):
    case, asked, to = batch("decode"), [], torch.Tensor.to
    wrapper, arguments = case.wrapper(), case.plan_arguments()
    wrapper.device = torch.device("cpu", 0)  # so that host tensors have to move

    def recorded(tensor, *args, non_blocking=False):
        asked.append(non_blocking)
        return to(tensor, *args)

    monkeypatch.setattr(torch.Tensor, "to", recorded)
    wrapper.plan(**arguments, non_blocking=False)
    assert not any(asked)
    wrapper.plan(**arguments)
    assert any(asked)


def test_get_seq_lens():
    assert flashinfer.get_seq_lens(ints(2, 5, 5, 6), ints(7, 0, 16), 16).tolist() == [39, 0, 16]
