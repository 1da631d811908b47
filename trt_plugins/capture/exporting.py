"""Capture for the length of one export."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trt_plugins import ops
from trt_plugins.capture import discovery, extensions, functions, stand_ins
from trt_plugins.capture.arguments import untraced
from trt_plugins.capture.ledger import Ledger
from trt_plugins.capture.reach import Reach, class_of
from trt_plugins.capture.session import Capture
from trt_plugins.capture.suspects import Suspects
from trt_plugins.errors import PluginError

_CONVOLUTIONS = {*functions.DECONVOLUTIONS, functional.conv1d, functional.conv2d, functional.conv3d}


class _ExportedFunctions(functions.Functions):
    """Transposed convolutions stay as they are here, since they are rewritten in the file."""

    def __init__(self, capture: Capture, suspects: Suspects) -> None:
        super().__init__(capture, deconv="never")
        self._suspects = suspects
        # The last flip: its result, its input, its axis, and both tensors' versions at the time.
        self._flip: tuple[Tensor, Tensor, int, tuple[int, int]] | None = None
        self._pooled: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._traced(func, args, kwargs or {})
        with self._suspects.marking():
            return self._traced(func, args, kwargs or {})

    def _traced(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in (torch.flip, Tensor.flip) and args:
            dims = [*args[1:], *kwargs.values()]
            return self._flipped(lambda: func(*args, **kwargs), args[0], dims)
        if func is Tensor.type_as and len(args) == 2 and _is_same_kind(*args):
            # PyTorch 2.11's exporter fails on a buffer that is cast to the type which it has.
            return args[0]
        if func in _CONVOLUTIONS and len(args) > 1 and torch.jit.is_tracing():
            groups = functions.argument(args, kwargs, 6, "groups", 1)
            args = (args[0], _with_known_shape(args[1], groups), *args[2:])
        return self.take(func, args, kwargs)

    def _source_of(self, x: Tensor, axis: int) -> Tensor | None:
        """The tensor that x is the flip of, if neither has been written to since."""
        if self._flip is None or self._flip[0] is not x or self._flip[2] != axis:
            return None
        source = self._flip[1]
        return source if self._flip[3] == (x._version, source._version) else None

    def _flipped(self, flip: Callable[[], Tensor], x: Tensor, dims: list[Any]) -> Tensor:
        dims = list(dims[0]) if dims and isinstance(dims[0], Sequence) else dims
        if x.dim() != 4 or len(dims) != 1 or torch.is_inference_mode_enabled() or x.is_inference():
            return flip()
        axis = dims[0] % 4
        if (source := self._source_of(x, axis)) is not None and source is self._pooled:
            self._flip = None
            return source
        result = flip()
        self._flip = result, x, axis, (result._version, x._version)
        return result

    def running_maximum(self, x: Tensor, axis: int) -> Tensor:
        """flip, cummax, flip becomes one reversed scan. The exporter drops the unused flips."""
        source = self._source_of(x, axis)
        if source is None:
            return super().running_maximum(x, axis)
        pooled = self._pooled = ops.corner_pool(source, "top" if axis == 2 else "left")
        return self._flipped(lambda: pooled.flip(axis), pooled, [axis])


def _is_same_kind(x: Tensor, other: Tensor) -> bool:
    return (x.dtype, x.device) == (other.dtype, other.device)


def _with_known_shape(weight: Tensor, groups: Any) -> Tensor:
    """The TorchScript exporter refuses a kernel whose shape was computed, as by `expand(channels)`.

    The node fixes its number of groups anyway, and with it the weight's shape.
    """
    with untraced():
        is_computed = not isinstance(weight, nn.Parameter) and isinstance(groups, Tensor)
        shape = list(weight.shape)
    return weight.reshape(shape) if is_computed else weight


class ExportCapture:
    """Runs a model either as the reference for a file, or as what the exporter is to trace."""

    def __init__(self, model: nn.Module) -> None:
        reached = [*model.modules(), *Reach(model, vars(model).get("forward")).values.values()]
        #: With those that it holds in lists and closures.
        self.modules = [value for value in reached if isinstance(value, nn.Module)]
        self._capture = Capture(discovery.find_targets(set(map(class_of, reached))), exporting=True)
        self.reference_ledger, self.ledger = Ledger(warns=False), Ledger(warns=False)
        self._labels = {target.label for target in self._capture.targets.values()}
        self.suspects = Suspects(self._labels)

    def choose_lookups_by(self, policy: str, hides_free_sizes: bool) -> None:
        self._capture.lookup, self._capture.hides_free_sizes = policy, hides_free_sizes

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        held = stand_ins.hold(self._capture.targets.values())
        try:
            yield
        finally:
            stand_ins.release(held)

    def run_reference(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With the originals, wherever they can run."""
        self._capture.is_reference, self._capture.ledger = True, self.reference_ledger
        try:
            return stand_ins.run_within(self._capture, forward, *args, **kwargs)
        except Exception as error:
            kept = self.reference_ledger.kept()
            if not kept or not extensions.cannot_run_here(error):
                raise
            raise PluginError(
                f"the model cannot run here ({extensions.what_is_missing(error)}), "
                f"and trt_plugins kept {'; '.join(kept)}"
            ) from error

    def run_replaced(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # An exporter may trace more than once, and the last trace counts.
        self.ledger, self.suspects = Ledger(warns=False), Suspects(self._labels)
        self._capture.is_reference, self._capture.ledger = False, self.ledger
        with _ExportedFunctions(self._capture, self.suspects):
            return stand_ins.run_within(self._capture, forward, *args, **kwargs)

    def skipped(self) -> list[tuple[str, str]]:
        """The label and the ops of each block that passed its trials, and that the trace never called."""
        traced = {label for label, _ in self.ledger.calls}
        return [
            (label, ", ".join(verdict.ops))
            for label, verdict in self.reference_ledger.replacements()
            if label not in traced
        ]
