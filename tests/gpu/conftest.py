import pytest
import torch

_ON_BLACKWELL_TOO = ("test_trtllm_", "test_own_bundle")


@pytest.fixture(autouse=True)
def needs_gpu(request):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if torch.cuda.get_device_capability()[0] == 10:
        if not request.path.stem.startswith(_ON_BLACKWELL_TOO):
            pytest.skip("tests the Hopper kernels")
        request.getfixturevalue("trtllm_bundle")
    yield
    torch.cuda.synchronize()  # a fault belongs to the test that caused it
    if torch.cuda.memory_reserved() > 2 << 30:  # so that tests can run side by side
        torch.cuda.empty_cache()
