"""Our nodes between built-in ones, under each way of running a session."""

import concurrent.futures

import pytest
import torch
from support import hosts
from support.compare import assert_matches

import trt_plugins
from trt_plugins import ops
from trt_plugins.runtime.session import CPU, CUDA, TENSORRT, with_shim

WEIGHT = torch.linspace(-1, 1, 9 * 16 * 16).sin().view(9, 16, 4, 4)


def network(x):
    """The odd width makes the correlation use its workspace, as the deconvolution does."""
    cost = ops.correlation(x.sin(), x.cos(), 3).relu()
    return ops.corner_pool(ops.conv_transpose(cost, WEIGHT, None, 2, 1).tanh(), "left") + 1


@pytest.fixture(scope="module")
def model():
    return hosts.legacy_export(
        network, [example()], input_names=["x"], output_names=["y"]
    ).SerializeToString()


def example():
    return torch.randn(2, 8, 40, 51)


def test_concurrent_runs_of_one_session(model, device):
    session, inputs = hosts.session(model, device), [example() for _ in range(4)]

    def work(x):
        expected = network(x)
        for _ in range(200 if device == "cuda" else 5):
            assert_matches(hosts.run_session(session, [x]), expected)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["binding", "user's stream", "CUDA graph"])
def test_bound_tensors(model, mode):
    stream = torch.cuda.Stream()
    settings = {
        "user's stream": {"user_compute_stream": str(stream.cuda_stream)},
        "CUDA graph": {"enable_cuda_graph": 1},
    }
    session = trt_plugins.ort_session(
        model, [(CUDA, hosts.providers("cuda")[0][1] | settings.get(mode, {}))]
    )
    x, y, binding = example().cuda(), network(example()).cuda(), session.io_binding()
    binding.bind_input("x", "cuda", 0, 1, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, 1, y.shape, y.data_ptr())
    for _ in range(5):
        fresh = example().cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # On the user's stream, the run must queue up behind this slow copy.
            torch.cuda._sleep(20_000_000)
            x.copy_(fresh)
        if mode != "user's stream":
            stream.synchronize()
        session.run_with_iobinding(binding)
        torch.cuda.synchronize()
        assert_matches(y, network(fresh.cpu()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_warns_when_a_gpu_is_not_obtained(model):
    with pytest.warns(RuntimeWarning, match="CUDAExecutionProvider was asked for and not obtained"):
        assert trt_plugins.ort_session(model, [CUDA, CPU]).get_providers() == [CPU]


def test_options_may_be_reused(model):
    options, x = hosts.onnxruntime.SessionOptions(), example()
    for _ in range(2):
        assert_matches(hosts.run_session(hosts.session(model, options=options), [x]), network(x))


def test_options_that_hold_our_library_already(model):
    options, x = hosts.onnxruntime.SessionOptions(), example()
    options.register_custom_ops_library(trt_plugins.library_path())
    first = hosts.session(model, options=options)
    # These have the settings of the first, and not its library.
    second = hosts.session(model, options=first.get_session_options())
    assert_matches(hosts.run_session(second, [x]), network(x))


def test_providers_on_the_options_are_kept(model, recwarn):
    options = hosts.onnxruntime.SessionOptions()
    if not hasattr(options, "add_provider_for_devices"):
        pytest.skip("needs ONNX Runtime 1.23")
    devices = [device for device in hosts.onnxruntime.get_ep_devices() if device.ep_name == CPU]
    options.add_provider_for_devices(devices[:1], {})
    assert trt_plugins.ort_session(model, options=options).get_providers() == [CPU]
    assert not recwarn


def test_tensorrt_provider_gets_the_shim_beside_the_users_plugins():
    _, settings = with_shim((TENSORRT, {"trt_extra_plugin_lib_paths": "mine.so"}))
    assert settings["trt_extra_plugin_lib_paths"] == f"mine.so;{trt_plugins.native.shim_path()}"
