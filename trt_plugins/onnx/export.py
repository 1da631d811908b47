"""From an unedited PyTorch model to a checked ONNX file."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch

from trt_plugins import deconv_policy, files, lookup_policy
from trt_plugins.detection.base import Detector
from trt_plugins.errors import PluginError, first_line
from trt_plugins.exporting import detections, inputs, ranges
from trt_plugins.exporting.check import Check
from trt_plugins.exporting.misses import Misses
from trt_plugins.exporting.subject import Call, Subject
from trt_plugins.onnx import convert, graphs, half, inference, recognition, storage
from trt_plugins.onnx.report import Report
from trt_plugins.ops._convolution import allows_tf32

_HALF_TYPES = {torch.float16: ir.DataType.FLOAT16, torch.bfloat16: ir.DataType.BFLOAT16}


def _check_options(dtype: torch.dtype, deconv: str, options: dict[str, Any]) -> None:
    deconv_policy.check(deconv)
    if dtype != torch.float32 and dtype not in _HALF_TYPES:
        raise PluginError(
            f"dtype is {dtype}, expected torch.float32, torch.float16 or torch.bfloat16"
        )
    if dtype == torch.bfloat16 and options["opset_version"] < half.BFLOAT16_OPSET:
        raise PluginError(
            f"bfloat16 needs opset {half.BFLOAT16_OPSET}, but opset_version is {options['opset_version']}"
        )


def _example_call(args: Any, kwargs: dict[str, Any] | None) -> Call:
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    # `torch.onnx.export` needs an empty dict after a last argument that is a dict. We do not.
    if len(args) > 1 and isinstance(args[-2], dict) and isinstance(args[-1], dict) and not args[-1]:
        args = args[:-1]
    return Call(args, dict(kwargs or {}))


def _refuse_float64_nodes(model: ir.Model) -> None:
    inference.infer_types(model)
    for node in filter(graphs.is_ours, graphs.every_node(model)):
        if any(value.dtype == ir.DataType.DOUBLE for value in graphs.inputs_of(node)):
            raise PluginError(
                f"{graphs.label(node)} is float64, which no runtime has our ops in. Export model.float()"
            )


def _measure_ranges(model: ir.Model, call: Call, report: Report) -> dict[ir.Value, float]:
    try:
        return ranges.largest_values(model, call)
    except Exception as error:
        report.not_compared.append(f"values with float16's range: {first_line(error)}")
        return {}


def _describe_capture(subject: Subject, model: ir.Model, report: Report) -> None:
    ledger = subject.capture.ledger
    op_types = {node.op_type for node in filter(graphs.is_ours, graphs.every_node(model))}
    report.replaced = ledger.replaced(op_types)
    report.kept = [
        f"{label}: the model takes another path while it is exported"
        for label, _ in subject.capture.skipped()
    ]


@contextlib.contextmanager
def _blaming_skipped_blocks(subject: Subject, report: Report) -> Iterator[None]:
    """A model may take another path while it is exported, as long as that gives the same results."""
    skipped = subject.capture.skipped()
    try:
        yield
        cause = next(iter(report.departures), None)
    except PluginError as error:
        if not skipped:
            raise
        cause = str(error)
    if skipped and cause:
        raise PluginError(
            f"{skipped[0][0]} was captured as {skipped[0][1]}, but is missing from the exported graph. "
            f"The model takes another path while it is exported, and {cause}"
        )


def export(
    model: Callable[..., Any],
    args: Any,
    path: files.PathLike,
    *,
    dtype: torch.dtype | None = None,
    portable: bool = False,
    deconv: str = "auto",
    recognise: bool = True,
    lookup: str = "auto",
    check: bool = True,
    **options: Any,
) -> Report:
    """Writes an unedited PyTorch model to ONNX, with our nodes in place of the blocks that we know.

    The model is traced in evaluation mode, and the file is then run on the CPU and compared with it.
    The model, the example and the random state are left as they were.

    Args:
        model: A module, or a bound method of one.
        args: Example inputs: one tensor, or a tuple of arguments.
        path: The file to write.
        dtype: `torch.float16` or `torch.bfloat16` for a half-precision file. Its inputs and outputs
            keep their types.
        portable: Writes standard operators only, for a runtime that cannot load our library.
        deconv: Which transposed convolutions become ours, as in `convert`.
        recognise: Also finds our ops in the traced graph by their arithmetic, as in `convert`.
        lookup: Whether RAFT's lookup stores its volume: "volume", "on_demand", or "auto" to store
            it if the shapes show that it is small.
        check: Runs the file against the model, and warns if it departs.
        options: Passed on to `torch.onnx.export`, such as `kwargs`, `dynamic_shapes` or `dynamo`.

    Returns:
        A Report of what was replaced, what was kept and why, and what the check compared.

    Raises:
        PluginError: If the file would be invalid, fails on the example, or has one of our nodes in
            float64. Nothing is written then.
    """
    dtype = dtype or torch.float32
    if dtype == torch.bfloat16:
        options.setdefault("opset_version", half.BFLOAT16_OPSET)
    _check_options(dtype, deconv, options)
    lookup_policy.check(lookup)
    call, external_data = (
        _example_call(args, options.pop("kwargs", None)),
        options.pop("external_data", False),
    )
    subject, report = Subject(model), Report(str(path))
    has_free_axes = bool(options.get("dynamic_axes"))
    subject.capture.choose_lookups_by(lookup, has_free_axes and not options.get("dynamo", True))
    detector = subject.module if isinstance(subject.module, Detector) else None
    if detector:
        options.setdefault("output_names", detector.output_names)
    sources = files.source_files([model, *(type(module) for module in subject.module.modules())])

    with files.replacing(path, inputs=sources) as draft:
        with detections.pointing_to_detector(subject.module):
            expected = subject.run(call)
        # The graph points to the model's weights, so it is written before they are restored.
        with subject.prepared():
            traced, call = subject.trace(call, options)
            _describe_capture(subject, traced, report)
            misses = Misses(subject.capture, traced)
            report.lookups = subject.capture.ledger.lookups(
                lookup, torch.float32 if portable else dtype
            )
            if not portable:
                _refuse_float64_nodes(traced)
                if recognise:
                    recognition.recognise(traced, report)
            if dtype in _HALF_TYPES:
                measure = functools.partial(_measure_ranges, call=call, report=report)
                half.to_half(traced, _HALF_TYPES[dtype], measure)
            convert.rewrite(traced, report, portable, deconv, bool(allows_tf32()))
            report.kept[:0] = subject.capture.ledger.kept() if portable else misses.lines()
            if detector:
                traced.metadata_props.update(detector.description.as_metadata())
            storage.write_model(traced, draft, external_data)
        checker = (detections.DetectionCheck if detector else Check)(subject, traced, report)
        if not check:
            report.unchecked = "check is False"
        elif checker.load(draft):
            with _blaming_skipped_blocks(subject, report):
                checker.run(call, expected, inputs.declared_ranges(options))
    for line in report.departures:
        warnings.warn(f"{report.path}: {line}", stacklevel=2)
    for gap in filter(None, [*report.not_compared, report.unchecked] if check else []):
        warnings.warn(f"{report.path} was not fully checked: {gap}", stacklevel=2)
    return report
