"""From an unedited PyTorch model to a checked ONNX file."""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_plugins import files
from trt_plugins.capture.accelerated import is_accelerated
from trt_plugins.capture.session import Capture
from trt_plugins.errors import PluginError, first_line, import_extra
from trt_plugins.onnx import convert, graphs, half, storage
from trt_plugins.onnx.report import Report
from trt_plugins.ops._convolution import allows_tf32
from trt_plugins.runtime.comparison import difference
from trt_plugins.runtime.session import CPU, ort_session

_BFLOAT16_OPSET = 22
# A relative difference above this draws a warning. It is taken in norm, since a threshold or an
# argmax may flip a few elements on rounding alone.
_SUSPICIOUS = {torch.float32: 1e-2, torch.float16: 1e-1, torch.bfloat16: 3e-1}


def _as_module(model: Callable[..., Any]) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    holder, owner = nn.Module(), getattr(model, "__self__", None)
    holder.forward = model
    if isinstance(owner, nn.Module):
        holder.add_module("model", owner)
        if model == owner.forward:
            # Looked up on each call, since the class's method may be one that is captured.
            holder.forward = functools.wraps(model)(
                lambda *args, **kwargs: owner.forward(*args, **kwargs)
            )
    return holder


@contextlib.contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Undoes every assignment to the modules' attributes, ours and their own."""
    states = [(module, dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for module, state in states:
            vars(module).clear()
            vars(module).update(state)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _captured_forward(
    module: nn.Module, capture: Capture, dtype: torch.dtype, expected: list[Tensor]
) -> Callable[..., Any]:
    """What the exporter traces: the model with its blocks replaced, computing in `dtype`."""
    own_forward = vars(module).get("forward")

    def run(*args: Any, **kwargs: Any) -> Any:
        with capture.applied(checking=False):
            # Looked up now, since the class's method may be one that is captured.
            forward = own_forward or type(module).forward.__get__(module)
            return forward(*args, **kwargs)

    def run_in_half(*args: Any, **kwargs: Any) -> Any:
        with half.HalfPrecision(dtype):
            result = run(*args, **kwargs)
        types = (y.dtype for y in expected)
        return pytree.tree_map_only(Tensor, lambda y: y.to(next(types)), result)

    return functools.wraps(module.forward)(run if dtype == torch.float32 else run_in_half)


def _trace(model: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> onnx.ModelProto:
    # Both exporters read a trailing dict as keywords, unless keywords follow it.
    if args and isinstance(args[-1], dict) and not options["kwargs"]:
        args = (*args, {})
    if options.get("dynamo") is False:
        file = io.BytesIO()
        torch.onnx.export(model, args, file, **options)  # type: ignore[arg-type]
        return onnx.load_from_string(file.getvalue())
    import_extra("onnxscript")
    program = torch.onnx.export(model, args, **{"verbose": False, **options})
    assert program is not None
    return program.model_proto


def _check(
    path: Path, inputs: list[Tensor], expected: list[Tensor], dtype: torch.dtype, report: Report
) -> None:
    try:
        session = ort_session(path, [CPU])
        names = [info.name for info in session.get_inputs()]
        if len(names) != len(inputs):
            raise PluginError(f"the file takes {len(names)} of the {len(inputs)} example tensors")
        outputs = session.run(
            None, {name: x.detach().cpu().numpy() for name, x in zip(names, inputs, strict=True)}
        )
    except Exception as failure:
        report.unchecked = first_line(failure)
        if dtype == torch.bfloat16:
            report.unchecked = (
                f"ONNX Runtime has few bfloat16 kernels on the CPU: {report.unchecked}"
            )
        return
    shapes, expected_shapes = [y.shape for y in outputs], [tuple(y.shape) for y in expected]
    if shapes != expected_shapes:
        raise PluginError(f"the file gives shapes {shapes}, but the model {expected_shapes}")
    report.max_difference = 0.0
    for info, actual, tensor in zip(session.get_outputs(), outputs, expected, strict=True):
        wanted = tensor.detach().cpu().double().numpy()
        error, finite = difference(info.name, actual, wanted, 0).error, np.isfinite(wanted)
        report.max_difference = max(report.max_difference, error)
        allowed = _SUSPICIOUS[dtype] * np.linalg.norm(wanted[finite])
        if error == np.inf or np.linalg.norm(actual[finite] - wanted[finite]) > allowed:
            warnings.warn(
                f"output '{info.name}' of {report.path} departs from the model's, by up to {error:.3g}",
                stacklevel=3,
            )


def export(
    model: Callable[..., Any],
    args: Any,
    path: files.PathLike,
    *,
    dtype: torch.dtype | None = None,
    portable: bool = False,
    deconv: str = "auto",
    check: bool = True,
    **options: Any,
) -> Report:
    """Writes a module, or a bound method of one, to ONNX with our nodes, in evaluation mode.

    Known blocks become our nodes after a check against the original on `args`. The model is left as
    it was. `dtype` asks for a float16 or bfloat16 file with the same input and output types, and
    `portable` for standard operators only. `deconv` is as in `convert`. With `check`, the file is run
    against the model. `options` go to `torch.onnx.export`.
    """
    convert.check_deconv_policy(deconv)
    dtype = dtype or torch.float32
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise PluginError(
            f"dtype is {dtype}, expected torch.float32, torch.float16 or torch.bfloat16"
        )
    if (
        dtype == torch.bfloat16
        and options.setdefault("opset_version", _BFLOAT16_OPSET) < _BFLOAT16_OPSET
    ):
        raise PluginError(
            f"bfloat16 needs opset {_BFLOAT16_OPSET}, but opset_version is {options['opset_version']}"
        )
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if len(args) > 1 and isinstance(args[-2], dict) and isinstance(args[-1], dict) and not args[-1]:
        args = args[:-1]
    kwargs = options["kwargs"] = options.get("kwargs") or {}
    external_data = options.pop("external_data", False)
    module, report = _as_module(model), Report(str(path))

    with files.replacing(path) as draft, _restored(module), torch.no_grad():
        for accelerated in filter(is_accelerated, module.modules()):
            del accelerated.forward
        capture = Capture(module.eval(), deconv=None)
        with _restored(module), capture.applied(checking=True):
            example = pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs))
            expected = _tensors(module(*example[0], **example[1]))
        module.forward = _captured_forward(module, capture, dtype, expected)
        if dtype != torch.float32:
            half.cast_layers(module, dtype)
        traced = ir.from_proto(_trace(module, args, options))
        capture.ledger.require_in(
            {node.op_type for node in filter(graphs.is_ours, graphs.every_node(traced))}
        )
        report.replaced, report.kept = capture.ledger.replaced(), capture.ledger.kept()
        convert.rewrite(traced, report, portable, deconv, bool(allows_tf32()))
        storage.write_model(traced, draft, external_data)
        if check:
            _check(draft, _tensors((args, kwargs)), expected, dtype, report)
        else:
            report.unchecked = "check is False"
    return report
