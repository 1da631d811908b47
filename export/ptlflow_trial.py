"""Exports one of ptlflow's models, unedited and with random weights, and measures the file."""

import contextlib
import inspect
import json
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import trt_plugins
from trt_plugins.errors import first_line
from trt_plugins.exporting.check import cpu_session
from trt_plugins.exporting.state import Snapshot

Size = tuple[int, int]
# The first at which a model gives finite numbers is used. Deep pyramids need the larger ones.
SIZES = [(128, 128), (256, 256), (512, 512)]
# On a smaller image VCN takes empty slices, which TorchScript's exporter gets wrong.
_OWN_SIZES = {"vcn": [(320, 320)], "vcn_small": [(320, 320)]}
UPDATES = 2
#: A file with a larger error is compared with the stock exporter's.
CLOSE = 1e-3
_UPDATE_COUNTS = ("iters", "iters_s8", "iters_per_level", "decoder_depth", "num_reg_refine")
_FRAMES = {"memfof": 3, "streamflow": 4, "videoflow_bof": 3, "videoflow_mof": 3}
#: TorchScript's is several times faster. The other is tried where that fails, at one size.
EXPORTERS: dict[str, dict[str, Any]] = {
    "TorchScript": {
        "dynamo": False,
        "input_names": ["images"],
        "dynamic_axes": {"images": {3: "height", 4: "width"}},
    },
    "dynamo": {"dynamo": True, "input_names": ["images"], "verbose": False},
}


@dataclass
class Attempt:
    """One file. An error is a share of the largest flow, or the reason why the file did not run."""

    exporter: str
    is_stock: bool
    failure: str | None = "it ran out of time"
    seconds: float = 0
    errors: list[float | str] = field(default_factory=list)
    #: These come from our report.
    nodes: dict[str, int] = field(default_factory=dict)
    kept: list[str] = field(default_factory=list)

    def is_right(self) -> bool:
        is_close = all(isinstance(error, float) and error < CLOSE for error in self.errors)
        return is_close and not self.failure


@dataclass
class Outcome:
    #: Why the model itself does not run, if it does not.
    failure: str | None = "it ran out of time"
    size: Size = SIZES[0]
    attempts: list[Attempt] = field(default_factory=list)

    def has_our_file(self) -> bool:
        return any(not (attempt.is_stock or attempt.failure) for attempt in self.attempts)


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """The constructor's, with those that it passes on to its base."""
    own = dict(inspect.signature(kind).parameters)
    base = kind.__mro__[1]
    return _parameters(base) | own if "kwargs" in own and base.__name__ != "BaseModel" else own


def build(name: str) -> nn.Module:
    """With few updates, and no weights to download."""
    import ptlflow

    kind = ptlflow.get_model_reference(name)
    settings: dict[str, Any] = {}
    for key, parameter in _parameters(kind).items():
        if key in _UPDATE_COUNTS and isinstance(parameter.default, int):
            settings[key] = min(parameter.default, UPDATES)
        elif key in _UPDATE_COUNTS:
            settings[key] = [1] * len(parameter.default)
        elif key == "block_dims":
            # The model writes to it, and its default is a tuple.
            settings[key] = list(parameter.default)
        elif key == "backbone_weights":
            settings[key] = None
    torch.manual_seed(0)
    return kind(**settings).eval()


class Flows(nn.Module):
    """Takes the images and gives the flow, where ptlflow's models take and give dicts."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model({"images": images})["flows"]


@dataclass
class Sample:
    images: Tensor
    flows: Tensor


def _sample(model: nn.Module, frames: int, size: Size) -> Sample:
    images = torch.rand(1, frames, 3, *size)
    # Some models keep a grid of the size that they last saw, which a trace would take for a constant.
    given = Snapshot([model])
    try:
        with torch.no_grad():
            flows = model(images.clone())
    finally:
        given.restore()
    if not flows.isfinite().all():
        raise ValueError("its flow is not finite")
    return Sample(images, flows)


def _first_sample(model: nn.Module, frames: int, sizes: list[Size]) -> Sample:
    for size in sizes[:-1]:
        with contextlib.suppress(Exception):
            return _sample(model, frames, size)
    return _sample(model, frames, sizes[-1])


def _errors(path: Path, samples: list[Sample]) -> Iterator[float | str]:
    session = cpu_session(path)
    for sample in samples:
        try:
            (flows,) = session.run(None, {"images": sample.images.numpy()})
            yield float(
                (torch.from_numpy(flows) - sample.flows).abs().max() / sample.flows.abs().max()
            )
        except Exception as error:
            yield first_line(error)


def _write(attempt: Attempt, model: nn.Module, samples: list[Sample], path: Path) -> None:
    options, example = EXPORTERS[attempt.exporter], (samples[0].images.clone(),)
    start, given = time.process_time(), Snapshot([model])
    try:
        if attempt.is_stock:
            with torch.no_grad():
                torch.onnx.export(model, example, path, **options)
        else:
            # Both exporters' files get the same comparison, below.
            report = trt_plugins.export(model, example, path, check=False, **options)
            attempt.nodes, attempt.kept = report.plugin_nodes, report.kept
        attempt.errors = list(_errors(path, samples if "dynamic_axes" in options else samples[:1]))
        attempt.failure = None
    except Exception as error:
        traceback.print_exc()
        attempt.failure = first_line(error.__cause__ or error)
    finally:
        given.restore()
    attempt.seconds = round(time.process_time() - start, 1)


def _attempt(
    name: str, attempt: Attempt, model: nn.Module, samples: list[Sample], folder: Path
) -> Attempt:
    """An attempt that an earlier run finished is not repeated."""
    stem = f"{name}.{attempt.exporter}.{'stock' if attempt.is_stock else 'ours'}"
    record = folder / f"{stem}.json"
    if record.exists():
        return Attempt(**json.loads(record.read_text()))
    _write(attempt, model, samples, folder / f"{stem}.onnx")
    record.write_text(json.dumps(asdict(attempt), indent=1))
    return attempt


def run(name: str, folder: Path, exporters: Iterable[str] = EXPORTERS) -> Iterator[Outcome]:
    """Gives the outcome so far before each slow step, and at the end. The files go in `folder`.

    Exporters are tried in turn until one writes our file. The stock exporter runs
    only where ours fails, or where our file is not close to the model.
    """
    outcome, frames = Outcome(), _FRAMES.get(name, 2)
    yield outcome
    try:
        model = Flows(build(name)).eval()
        samples = [_first_sample(model, frames, _OWN_SIZES.get(name, SIZES))]
    except Exception as error:
        traceback.print_exc()
        yield Outcome(first_line(error))
        return
    height, width = samples[0].images.shape[-2:]
    outcome.failure, outcome.size = None, (height, width)
    # A model may be built for one size.
    with contextlib.suppress(Exception):
        samples.append(_sample(model, frames, (height + 64, width + 128)))
    for exporter in exporters:
        for is_stock in False, True:
            outcome.attempts.append(Attempt(exporter, is_stock))
            yield outcome
            attempt = outcome.attempts[-1] = _attempt(
                name, outcome.attempts[-1], model, samples, folder
            )
            if attempt.is_right():
                break
        if outcome.has_our_file():
            break
    yield outcome
