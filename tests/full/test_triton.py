"""examples/serve.py with a real Triton server, on the loopback address."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import detectors, onnx_files

import trt_plugins

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("triton")]
ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/serving.md").read_text()
# The project is not installed in Triton's environment.
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
LOOPBACK = "127.0.0.1"
TYPES = {"FP16": "float16", "FP32": "float32", "INT32": "int32", "INT64": "int64"}
# A batch then leaves when it is full, however slow the machine is.
UNTIL_FULL = ["--delay-ms", "60000"]


@pytest.fixture(scope="module")
def python():
    """Of an environment with NumPy 1 and no PyTorch. It is kept between runs."""
    folder, uv = ROOT / "build/triton", [sys.executable, "-m", "uv", "--quiet"]
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    packages = [*needed, "onnxruntime", re.search(r"nvidia-pytriton==[\d.]+", PAGE)[0]]
    subprocess.run(
        [*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True
    )
    subprocess.run(
        [*uv, "pip", "install", "--python", folder / "bin/python", *packages], check=True
    )
    return folder / "bin/python"


def free_ports(host):
    """The first of three in a row, below those that the system hands to clients."""
    for first in range(20000, 21000, 3):
        with contextlib.suppress(OSError):
            for port in range(first, first + 3):
                socket.create_server((host, port)).close()
            return first
    raise OSError("no free ports")


class Server:
    def __init__(self, process, host, port, log):
        self.process, self.host, self.port, self.log = process, host, port, log
        self.printed = ""
        while "Serving" not in self.printed:
            line = process.stdout.readline()
            assert line, log.read_text()
            self.printed += line

    def request(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection(self.host, self.port, 120)) as link:
            link.request("POST" if body else "GET", path, body and json.dumps(body))
            return json.load(link.getresponse())

    def infer(self, feed):
        """The outputs, or the text of the error."""
        codes = {name: code for code, name in TYPES.items()}
        inputs = [
            {"name": name, "shape": x.shape, "datatype": codes[x.dtype.name], "data": x.tolist()}
            for name, x in feed.items()
        ]
        answer = self.request("/v2/models/model/infer", {"inputs": inputs})
        return answer.get("error") or {
            y["name"]: np.array(y["data"], TYPES[y["datatype"]]).reshape(y["shape"])
            for y in answer["outputs"]
        }

    def infer_at_once(self, feeds):
        with ThreadPoolExecutor(len(feeds)) as clients:
            return list(clients.map(self.infer, feeds))

    def batches(self):
        """By Triton's own statistics, how many batches of each size it has run."""
        (model,) = self.request("/v2/models/model/stats")["model_stats"]
        return {row["batch_size"]: row["compute_infer"]["count"] for row in model["batch_stats"]}

    def has_waiting_request(self):
        with contextlib.closing(http.client.HTTPConnection(self.host, self.port + 2, 120)) as link:
            link.request("GET", "/metrics")
            return re.search(rb"pending_request_count{.*} 1", link.getresponse().read())

    def descendants(self):
        import psutil

        return psutil.Process(self.process.pid).children(recursive=True)

    def addresses(self):
        links = [link for child in self.descendants() for link in child.net_connections()]
        return {
            (link.laddr.ip.removeprefix("::ffff:"), link.laddr.port)
            for link in links
            if link.status == "LISTEN"
        }


@pytest.fixture
def serving(python, tmp_path):
    """Starts a server. At the end it must stop at the signal, and leave nothing behind."""

    @contextlib.contextmanager
    def start(path, *options, host=None, stop=signal.SIGTERM):
        port, log, scratch = free_ports(host or LOOPBACK), tmp_path / "log", tmp_path / "tmp"
        scratch.mkdir()
        command = [python, ROOT / "examples/serve.py", path.name, "--port", str(port), *options]
        with log.open("w") as errors:
            process = subprocess.Popen(
                command + ["--host", host] * bool(host),
                cwd=path.parent,
                env=ENVIRONMENT | {"TMPDIR": str(scratch)},
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )
        try:
            yield (server := Server(process, host or LOOPBACK, port, log))
            children = server.descendants()
            # A terminal sends Ctrl-C to the whole group.
            (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
            assert process.wait(60) == 0, log.read_text()
            assert not any(child.is_running() for child in children)
            assert not list(scratch.glob("trt-plugins-serve-*"))
            assert "Traceback" not in log.read_text()
        finally:
            process.kill()
            process.communicate()

    return start


def saved(folder, text):
    path = folder / 'a "quoted" café.onnx'
    onnx.save(onnx_files.parse(f"net {text}"), path)
    return path


def test_detector_under_concurrent_clients(serving, tmp_path):
    model, path = detectors.torchvision_rcnn("mask"), tmp_path / "model.onnx"
    example = detectors.photos(["astronaut", "coffee"], 80, 100)
    free = ({0: torch.export.Dim.DYNAMIC},)
    trt_plugins.export(trt_plugins.detector(model), example, path, dynamic_shapes=free, check=False)
    images = detectors.photos(["chelsea", "rocket", "coffee", "astronaut"], 80, 100)
    images = torch.cat([images, images.flip(3)])
    with torch.no_grad():
        expected = model(list(images))
    feeds = [{"images": image[None].numpy()} for image in images]

    def check(answers, first=0):
        for at, answer in enumerate(answers, first):
            assert answer["count"].shape == (1, 1) and answer["count"] > 0
            # torchvision pastes its masks, so those are compared with the file's own.
            masks, answer["count"] = answer.pop("masks"), answer["count"][:, 0]
            wanted = {name: expected[at][name] for name in ("boxes", "scores", "labels")}
            detectors.assert_same_detections(answer, [wanted])
            alone = detectors.run_file(path, images=images[at : at + 1])
            np.testing.assert_allclose(masks, alone["masks"], atol=5e-4)

    with serving(path, "--max-batch", "4", *UNTIL_FULL, stop=signal.SIGINT) as server:
        assert server.addresses() == {(LOOPBACK, server.port + at) for at in range(3)}
        check(server.infer_at_once(feeds))
        assert server.batches() == {4: 2}

        good = feeds[0]["images"]
        assert "unexpected shape" in server.infer({"images": good[..., :50]})
        assert "INT32" in server.infer({"images": good.astype(np.int32)})
        assert "'picture'" in server.infer({"picture": good})
        assert "must be <= 4" in server.infer({"images": good.repeat(5, 0)})
        # These pixels overflow in the network, beside three good images.
        overflowing = {"images": np.full_like(good, 3e38)}
        check(server.infer_at_once([overflowing, *feeds[1:4]])[1:], first=1)
        assert server.batches() == {4: 3}
        assert "restricted" in server.request("/v2/systemsharedmemory/status")["error"]
    assert "one by one" not in server.log.read_text()


def test_failing_request_spares_the_rest_of_its_batch(serving, tmp_path):
    path = saved(
        tmp_path,
        "(int64[N] at) => (float[N] y) <float[3] table = {10, 20, 30}> { y = Gather(table, at) }",
    )
    with serving(path, "--max-batch", "4", *UNTIL_FULL) as server:
        feeds = [{"at": np.array(rows)} for rows in ([[2], [0]], [[7]], [[1]])]
        first, bad, last = server.infer_at_once(feeds)
        assert "out of data bounds" in bad
        assert (first["y"].tolist(), last["y"].tolist()) == ([[30], [10]], [[20]])
        assert server.infer({"at": np.array([[0]] * 4)})["y"].tolist() == [[10]] * 4
    assert "one by one" in server.log.read_text()


def test_fixed_batch_with_free_sizes_on_another_address(serving, tmp_path):
    path = saved(tmp_path, "(float[4, W] x) => (float[4, W] y) { y = Neg(x) }")
    with serving(path, "--delay-ms", "200", host="127.0.0.2") as server:
        assert server.addresses() == {("127.0.0.2", server.port + at) for at in range(3)}
        shapes = [(1, 3), (2, 3), (1, 5), (4, 5), (1, 0)]
        feeds = [{"x": onnx_files.random(*shape)} for shape in shapes]
        for feed, answer in zip(feeds, server.infer_at_once(feeds), strict=True):
            np.testing.assert_array_equal(answer["y"], -feed["x"], strict=True)


def test_boxes_and_scalars_are_served_one_at_a_time(serving, tmp_path):
    path = saved(
        tmp_path,
        """(float[N, 2, 8, 8] x, float[K, 5] boxes, float gain) => (float[K, 2, 2, 2] y, float top) {
            pooled = MaxRoiPool <pooled_shape = [2, 2]> (x, boxes)
            y = Mul(pooled, gain)
            top = ReduceMax <keepdims = 0> (x)
        }""",
    )
    boxes, gain = np.float32([[0, 0, 0, 7, 7], [0, 1, 2, 5, 6]]), np.float32([2])
    feeds = [{"x": onnx_files.random(1, 2, 8, 8) + at, "boxes": boxes} for at in range(4)]
    model = trt_plugins.load_onnx(path, device="cpu")
    with serving(path) as server:
        assert "one at a time" in server.printed
        answers = server.infer_at_once([feed | {"gain": gain} for feed in feeds])
        for feed, answer in zip(feeds, answers, strict=True):
            expected = model(feed, gain=gain[0])
            np.testing.assert_array_equal(answer["y"], expected["y"], strict=True)
            assert answer["top"].tolist() == [expected["top"]]


def test_waiting_request_is_answered_before_the_server_stops(serving, tmp_path):
    path = saved(tmp_path, "(float[N, 1] x) => (float[N, 1] y) { y = Neg(x) }")
    with ThreadPoolExecutor() as client, serving(path, "--delay-ms", "3000") as server:
        answer = client.submit(server.infer, {"x": np.float32([[5]])})
        while not answer.done() and not server.has_waiting_request():
            time.sleep(0.02)
        assert not answer.done()
    assert answer.result()["y"].tolist() == [[-5]]


def test_float16_over_grpc(serving, python, tmp_path):
    path = saved(tmp_path, "(float16[N, 2] x) => (float16[N, 2] y) { y = Add(x, x) }")
    script = """
import sys, numpy
from pytriton.client import ModelClient
with ModelClient(sys.argv[1], "twice") as client:
    print(repr(client.infer_batch(x=numpy.float16([[1.5, -3]]))["y"]))
"""
    with serving(path, "--name", "twice") as server:
        command = [python, "-c", script, f"grpc://{LOOPBACK}:{server.port + 1}"]
        assert subprocess.check_output(command, text=True) == "array([[ 3., -6.]], dtype=float16)\n"


def test_the_pages_example(serving, python, tmp_path, monkeypatch):
    export, client = re.findall(r"```py(?:thon)?\n(.*?)```", PAGE, re.DOTALL)
    start, answer = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(export, {})
    with serving(tmp_path / "model.onnx", "--device", "cpu") as server:
        for at in range(3):
            start = start.replace(str(8000 + at), str(server.port + at))
        assert server.printed == start
        command = [python, "-c", client.replace(":8000", f":{server.port}")]
        assert subprocess.check_output(command, text=True) == answer


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "cannot read absent.onnx"),
        (["model.onnx", "--name", "../up"], "--name is '../up'"),
        (["model.onnx", "--delay-ms", "nan"], "--delay-ms is nan"),
        (["model.onnx", "--batching", "always"], "the batch is fixed at 1"),
        (["model.onnx", "--port", "{taken}"], "Address already in use"),
        (["model.engine"], "tensorrt is not installed"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, python, tmp_path):
    saved(tmp_path, "(float[1] x) => (float[1] y) { y = Neg(x) }").rename(tmp_path / "model.onnx")
    with socket.create_server((LOOPBACK, 0)) as other:
        arguments = [word.format(taken=other.getsockname()[1]) for word in arguments]
        done = subprocess.run(
            [python, ROOT / "examples/serve.py", "--port", str(free_ports(LOOPBACK)), *arguments],
            cwd=tmp_path,
            env=ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=120,
        )
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1
