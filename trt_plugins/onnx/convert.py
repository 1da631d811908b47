"""File to file, without PyTorch."""

from typing import Any

import onnx_ir as ir

from trt_plugins import deconv_policy, files
from trt_plugins.errors import PluginError
from trt_plugins.onnx import (
    functions,
    fusions,
    graphs,
    half,
    layout,
    opsets,
    recognition,
    repairs,
    rewrites,
    storage,
)
from trt_plugins.onnx.portable import to_standard
from trt_plugins.onnx.report import Report

_HALF_TYPES = {"float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}


def _half_type(dtype: Any) -> ir.DataType | None:
    """`dtype` is a name, or PyTorch's or NumPy's type."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if dtype is not None and name not in ("float32", *_HALF_TYPES):
        raise PluginError(f"dtype is {dtype!r}, expected one of float32, {', '.join(_HALF_TYPES)}")
    return _HALF_TYPES.get(name)


def _to_half(model: ir.Model, dtype: ir.DataType, report: Report) -> None:
    if dtype == ir.DataType.BFLOAT16:
        opsets.upgrade(model, half.BFLOAT16_OPSET)
    else:
        report.not_compared.append(
            "values with float16's range, since convert has no example. "
            "Run `trt-plugins verify SOURCE TARGET --inputs FILE.npz` on real data"
        )
    half.to_half(model, dtype, measure=lambda model: {})


def rewrite(
    model: ir.Model,
    report: Report,
    portable: bool,
    deconv: str,
    allow_tf32: bool = True,
    channels_last: bool = False,
    recognise: bool = False,
    dtype: ir.DataType | None = None,
) -> ir.Model:
    """Runs every pass on `model`, in place, fills in `report`, and gives the model back."""

    def is_mmcvs(node: ir.Node) -> bool:
        return node.domain in graphs.MMCV_DOMAINS

    def is_wanted(node: ir.Node) -> bool:
        return rewrites.cannot_run(node, graphs.opset(model)) if portable else not is_mmcvs(node)

    def is_relevant(node: ir.Node) -> bool:
        return graphs.is_ours(node) or rewrites.is_candidate(node)

    def goes_before_rounding(node: ir.Node) -> bool:
        # Which deconvolutions become ours depends on their type.
        return is_wanted(node) and node.op_type != "ConvTranspose"

    def goes_last(node: ir.Node) -> bool:
        return is_wanted(node) and not (dtype and goes_before_rounding(node))

    functions.inline(model, lambda node: bool(dtype) or is_relevant(node))
    repairs.restore_coordinates(model, report)
    # mmcv's nodes go first, since the types of everything after them are unknown until then.
    if any(is_mmcvs(node) and is_relevant(node) for node in model.graph.all_nodes()):
        rewrites.to_plugins(model, report, deconv, allow_tf32, is_mmcvs)
    if recognise and not portable:
        recognition.recognise(model, report)
    if dtype:
        rewrites.to_plugins(model, report, deconv, allow_tf32, goes_before_rounding)
        _to_half(model, dtype, report)
    if any(map(is_relevant, model.graph.all_nodes())):
        rewrites.to_plugins(model, report, deconv, allow_tf32, goes_last)
        if portable:
            to_standard(model, report)
        else:
            fusions.fuse(model, report)
            if channels_last:
                layout.to_channels_last(model, report)
    report.describe(model)
    return model


def convert(
    source: files.PathLike,
    target: files.PathLike,
    *,
    portable: bool = False,
    deconv: str = "auto",
    channels_last: bool = False,
    dtype: Any = None,
    recognise: bool = True,
) -> Report:
    """Puts our nodes into an existing ONNX file, or with `portable` takes them out. Needs no PyTorch.

    mmcv's nodes, MaxRoiPool, MaxPool with indices, MaxUnpool and some ConvTranspose nodes become ours.
    Our nodes then take over the crops, sums, scales, norms and activations that follow them.

    Args:
        source: The ONNX file to read.
        target: The file to write. It may be `source`, but not a link to it, nor its external data.
        portable: Goes the other way: ours and mmcv's nodes become standard operators.
        deconv: Which transposed convolutions to take: "always", "never", or "auto" for depthwise
            upsampling and for those that a runtime refuses.
        channels_last: Writes our nodes in the form that suits ONNX Runtime's CUDA provider with
            `prefer_nhwc`. Any other host runs that file more slowly.
        dtype: "float16" or "bfloat16" runs a float32 file's layers in that type, as `export` does.
            Its inputs and outputs keep their types.
        recognise: Also finds CARAFE, correlation and lookups that are spelled in standard operators.

    Returns:
        A Report of what was replaced, what was kept and why, and which foreign nodes remain.

    Raises:
        PluginError: If `source` cannot be read, if `portable` and `channels_last` are both set, or if
            a node has no portable form. Nothing is written then.
    """
    deconv_policy.check(deconv)
    half_type = _half_type(dtype)
    if portable and channels_last:
        raise PluginError(
            "portable and channels_last exclude each other: only our nodes have that form"
        )
    model, report = storage.load_model(source), Report(str(target))
    in_place, data_files = files.is_same_name(source, target), storage.data_files(model)
    with files.replacing(target, inputs=[None if in_place else source, *data_files]) as draft:
        rewrite(
            model,
            report,
            portable,
            deconv,
            channels_last=channels_last,
            recognise=recognise,
            dtype=half_type,
        )
        # Other files may share the source's data, so converting in place leaves that as it is.
        storage.write_model(
            model, draft, external_data=bool(data_files) and not in_place, keep_data_files=in_place
        )
    return report
