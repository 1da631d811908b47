from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    default = Path(__file__).parent / "golden"
    parser.addoption("--golden", type=Path, default=default, help="folder of golden cases")
    parser.addoption("--fuzz", type=int, default=150, help="random calls per op")
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_configure(config):
    torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(2)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("full") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="runs in `make test-full`"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    return getattr(torch, request.param)
