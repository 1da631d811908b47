"""Five stock networks in float16: our three ways to run each, against `torch.compile`."""

import copy
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torchvision.ops import FrozenBatchNorm2d

import trt_plugins
from benchmarks import timing
from models.stock_networks import NETWORKS
from trt_plugins.runtime import runtimes

PEER = "torch.compile"
# The most time that `load_onnx` and `accelerate` may take, as multiples of the peer's.
TARGETS = {
    "fpn_carafe": (0.65, 0.65),
    "segnet": (0.85, 1),
    "pwcnet": (1, 0.85),
    "raft": (1.3, 0.95),
    "pose": (1.25, 1),
}
# Kernels by their names. The first kind that matches counts.
KINDS = {
    "Ours": "trt_plugins",
    "Convolutions": "convFwd|xmma|cutlass|nvjet|dgrad|cask|nhwcAddPadding",
    "Elementwise": "ElementWise|op_generic_tensor",
    "Layout": "[Tt]ranspose|Concat|Split|Memcpy",
    "Other": "",
}


@dataclass
class Contender:
    #: Runs the network on data that is on the GPU already.
    run: Callable[[], Any]
    #: Gives the outputs of such a run.
    outputs: Callable[[], Any]


def _error(actual: Any, expected: Any) -> float:
    """The largest of the outputs' relative errors, in norm."""
    pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True)
    errors = [
        (torch.as_tensor(got).to(wanted) - wanted).norm() / wanted.norm() for got, wanted in pairs
    ]
    return float(torch.stack(errors).max())


def with_norms_folded(model: nn.Module, kind: type[Any]) -> nn.Module:
    """A copy in which each layer of this kind has taken in the batch norm that is listed after it."""
    model = copy.deepcopy(model)
    for block in list(model.modules()):
        for (name, layer), (norm_name, norm) in itertools.pairwise(list(block.named_children())):
            if isinstance(layer, kind) and isinstance(norm, nn.BatchNorm2d | FrozenBatchNorm2d):
                transposed = isinstance(layer, nn.ConvTranspose2d)
                setattr(block, name, nn.utils.fuse_conv_bn_eval(layer, norm, transposed))
                setattr(block, norm_name, nn.Identity())
    return model


class Trial:
    """One network, with its inputs and its float32 outputs."""

    def __init__(self, name: str) -> None:
        self.ops = NETWORKS[name].ops
        self.model, self.inputs = NETWORKS[name].build(), NETWORKS[name].inputs()
        self.names = [f"image{at}" for at in range(len(self.inputs))]
        self.on_gpu = [x.cuda() for x in self.inputs]
        model = copy.deepcopy(self.model).cuda()
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self.expected = model(*self.on_gpu)
            with torch.autocast("cuda", torch.float16):
                #: How far half precision moves the stock model itself.
                self.stock_error = _error(model(*self.on_gpu), self.expected)

    def export(self, path: Path, deconv: str = "auto") -> None:
        report = trt_plugins.export(
            self.model,
            tuple(self.inputs),
            path,
            dtype=torch.float16,
            deconv=deconv,
            input_names=self.names,
            check=False,
        )
        if missing := self.ops - report.plugin_nodes.keys():
            raise timing.WrongResult(f"the file has no {missing}: {report}")

    def in_session(self, path: Path) -> Contender:
        feed = {name: x.numpy() for name, x in zip(self.names, self.inputs, strict=True)}
        loaded = runtimes.load(runtimes.ORT_CUDA, path, feed)
        return Contender(loaded.run_in_place, lambda: list(loaded.run().values()))

    def loaded(self, path: Path) -> Contender:
        model = trt_plugins.load_onnx(path, device="cuda")
        feed = dict(zip(self.names, self.on_gpu, strict=True))
        model(feed)
        if model.why_not:
            print(f"{path.name} runs without {model.why_not}")
        return Contender(lambda: model(feed), lambda: list(model(feed).values()))

    def compiled(self, accelerate: bool) -> Contender:
        layout = torch.channels_last
        # Freezing would fold these too, but PyTorch 2.11 scales the wrong axis of their weights.
        model = with_norms_folded(self.model, nn.ConvTranspose2d)
        model.to("cuda", memory_format=layout)  # type: ignore[call-overload]
        inputs = [x.contiguous(memory_format=layout) for x in self.on_gpu]
        if accelerate:
            model = trt_plugins.accelerate(model, memory_format=layout)
            # The first call finds and checks the blocks.
            with torch.no_grad(), torch.autocast("cuda", torch.float16):
                model(*inputs)
        function = torch.compile(model, mode="reduce-overhead", dynamic=False)

        def run() -> Tensor | list[Tensor]:
            with torch.no_grad(), torch.autocast("cuda", torch.float16):
                return function(*inputs)

        # It compiles, warms up and records on its first three calls.
        with torch._inductor.config.patch(freezing=True):
            for _ in range(3):
                run()
        return Contender(run, run)

    def measure(self, contender: Contender) -> dict[str, Any]:
        """Raises WrongResult unless the outputs are about as near to float32's as the stock model's."""
        error = _error(contender.outputs(), self.expected)
        if not error <= 2 * self.stock_error:
            raise timing.WrongResult(
                f"error {error:.2g}, and the stock model's {self.stock_error:.2g}"
            )
        return {"us": call_time(contender.run), "error": error}


def call_time(run: Callable[[], Any]) -> float:
    """The wall clock of one call and the wait for it, in µs."""

    def run_and_wait() -> None:
        run()
        torch.cuda.synchronize()

    return timing.wall_time(run_and_wait, 0.3)


def kernel_times(run: Callable[[], Any], repeats: int = 3) -> dict[str, tuple[float, float]]:
    """Each kernel's launches and µs in one run, the longest first. It sees any library's kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            run()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    return {
        event.key: (event.count / repeats, event.device_time_total / repeats)
        for event in events
        if event.device_time_total
    }


def by_kind(kernels: dict[str, tuple[float, float]]) -> dict[str, float]:
    totals = dict.fromkeys(KINDS, 0.0)
    for name, (_, us) in kernels.items():
        totals[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += us
    return totals


def row(name: str, figures: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The stored form of one network's measurements, which `figures` has by contender."""
    result = {
        "row": name,
        "type": "float16",
        "us": figures["load_onnx"]["us"],
        "target": TARGETS[name][0],
        "accelerate_target": TARGETS[name][1],
        "kernels": by_kind(figures["load_onnx"]["kernels"]),
        "session_us": figures["ort_session"]["us"],
    }
    if PEER in figures:
        result |= {
            "peers": {PEER: figures[PEER]["us"]},
            "accelerate_us": figures["accelerate"]["us"],
        }
    return result


def measure(only: list[str] | None, peers: bool) -> Iterator[dict[str, Any]]:
    """Without `peers`, nothing is compiled."""
    for name in (name for name in NETWORKS if not only or any(part in name for part in only)):
        trial = Trial(name)
        with tempfile.TemporaryDirectory() as folder:
            trial.export(path := Path(folder, f"{name}.onnx"))
            contenders = {"ort_session": trial.in_session(path), "load_onnx": trial.loaded(path)}
        if peers:
            torch.compiler.reset()
            contenders |= {PEER: trial.compiled(False), "accelerate": trial.compiled(True)}
        figures = {label: trial.measure(entry) for label, entry in contenders.items()}
        figures["load_onnx"]["kernels"] = kernel_times(contenders["load_onnx"].run)
        yield row(name, figures)
