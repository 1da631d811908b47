"""The model that is being exported, and the ways in which it is run."""

import contextlib
import functools
import inspect
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_plugins.capture.arguments import untraced
from trt_plugins.capture.exporting import ExportCapture
from trt_plugins.errors import import_extra
from trt_plugins.exporting.state import Snapshot
from trt_plugins.ops._symbolic import require_exporter


@dataclass
class Call:
    """The arguments of one call of the model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))

    def with_leaves(self, leaves: list[Any]) -> "Call":
        return Call(*pytree.tree_unflatten(leaves, pytree.tree_structure((self.args, self.kwargs))))

    def cloned(self) -> "Call":
        """A model may write to its inputs, and an exporter merges two inputs that are one tensor."""
        leaves = [x.detach().clone() if isinstance(x, Tensor) else x for x in self.leaves()]
        return self.with_leaves(leaves)


def _unwrapped(module: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and the data-parallel wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    inner = vars(module)["_modules"]
    return _unwrapped(inner["_orig_mod"]) if "_orig_mod" in inner else module


def _as_module(model: Callable[..., Any]) -> nn.Module:
    if isinstance(model, nn.Module):
        return _unwrapped(model)
    holder, owner = nn.Module(), getattr(model, "__self__", None)
    holder.forward = model
    if isinstance(owner, nn.Module):
        holder.add_module("model", owner)
        if model == owner.forward:
            # Looked up on each call, since the class's method may be one that is captured.
            holder.forward = functools.wraps(model, updated=())(
                lambda *args, **kwargs: owner.forward(*args, **kwargs)
            )
    return holder


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """A model on a GPU would otherwise be further from the truth than its file."""
    cudnn: Any = torch.backends.cudnn
    backends = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    settings = [backend.fp32_precision for backend in backends]
    # `cudnn.flags()` reads this older switch, which raises unless it agrees with the newer ones.
    was_allowed = None
    with contextlib.suppress(RuntimeError):
        was_allowed, cudnn.allow_tf32 = cudnn.allow_tf32, False
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        if was_allowed is not None:
            cudnn.allow_tf32 = was_allowed
        for backend, setting in zip(backends, settings, strict=True):
            backend.fp32_precision = setting


class Subject:
    """Every run starts from the state that the model was given in, and leaves it in that state."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self.module = _as_module(model)
        self.capture = ExportCapture(self.module)
        self._given = Snapshot(self.capture.modules)

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """In evaluation mode and uncompiled, with the stand-ins in place."""
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        try:
            with self.capture.installed(), torch.random.fork_rng(gpus), torch.no_grad():
                for module in list(self.module.eval().modules()):
                    self._uncompile(module)
                yield
        finally:
            self._given.restore()

    @staticmethod
    def _uncompile(module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            return
        vars(module).pop("_compiled_call_impl", None)
        for name, child in list(module._modules.items()):
            module._modules[name] = None if child is None else _unwrapped(child)

    def run(self, call: Call, mode: Any = None) -> list[Any]:
        """The leaves of the model's own result. `mode` is a context in which to run it."""
        call = call.cloned()
        with self.prepared(), _without_tf32(), torch.compiler.set_stance("force_eager"):
            with mode or contextlib.nullcontext():
                result = self.capture.run_reference(self.module, *call.args, **call.kwargs)
            # An output may be one of the model's buffers, which is about to be restored.
            return Call((result,), {}).cloned().leaves()

    def trace(self, call: Call, options: dict[str, Any]) -> tuple[ir.Model, Call]:
        """Call it while `prepared`. Also gives the call, with its leaves in the order of the file's inputs."""
        dynamo = options.get("dynamo", True)
        require_exporter(dynamo)
        module, own_forward = self.module, vars(self.module).get("forward")

        @functools.wraps(module.forward, updated=())
        def captured_forward(*args: Any, **kwargs: Any) -> Any:
            forward = own_forward or type(module).forward.__get__(module)
            result = self.capture.run_replaced(forward, *args, **kwargs)
            if not dynamo:
                # This exporter runs the real model, and reads its buffers afterwards.
                with untraced():
                    before.restore()
            return result

        if not isinstance(module, torch.jit.ScriptModule):
            module.forward = captured_forward
        before = Snapshot([] if dynamo else self.capture.modules)
        trace = _trace_with_dynamo if dynamo else _trace_with_torchscript
        return trace(module, call, options)


def _exporter_arguments(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    call = call.cloned()
    # Both exporters read a trailing dict as keywords, unless keywords follow it.
    is_ambiguous = call.args and isinstance(call.args[-1], dict) and not call.kwargs
    return (*call.args, {}) if is_ambiguous else call.args, call.kwargs


def _trace_with_dynamo(
    module: nn.Module, call: Call, options: dict[str, Any]
) -> tuple[ir.Model, Call]:
    import_extra("onnxscript")
    args, kwargs = _exporter_arguments(call)
    program = torch.onnx.export(module, args, kwargs=kwargs, **{"verbose": False, **options})
    assert program is not None and program.exported_program is not None
    layout = program.exported_program.call_spec.in_spec
    keywords = pytree.tree_unflatten(range(layout.num_leaves), layout)[1]
    return program.model, Call(call.args, {name: call.kwargs[name] for name in keywords})


def _trace_with_torchscript(
    module: nn.Module, call: Call, options: dict[str, Any]
) -> tuple[ir.Model, Call]:
    (args, kwargs), file = _exporter_arguments(call), io.BytesIO()
    torch.onnx.export(module, args, file, kwargs=kwargs, **options)  # type: ignore[arg-type]
    if not isinstance(module, torch.jit.ScriptModule):
        # It passes every argument in the signature's order, defaults too.
        later = list(inspect.signature(module.forward).parameters.values())[len(call.args) :]
        given = {p.name: call.kwargs.get(p.name, p.default) for p in later}
        named = {
            name: value for name, value in given.items() if value is not inspect.Parameter.empty
        }
        call = Call(call.args, named | call.kwargs)
    return ir.from_proto(onnx.load_from_string(file.getvalue())), call
