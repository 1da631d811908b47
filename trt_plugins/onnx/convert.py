"""File to file, without PyTorch."""

import onnx
import onnx.inliner

from trt_plugins import files
from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs, rewrites
from trt_plugins.onnx.portable import to_standard
from trt_plugins.onnx.report import Report


def check_deconv_policy(deconv: str) -> None:
    if deconv not in rewrites.DECONV_POLICIES:
        raise PluginError(
            f"deconv is {deconv!r}, expected one of {', '.join(rewrites.DECONV_POLICIES)}"
        )


def _is_relevant(node: onnx.NodeProto) -> bool:
    return graphs.is_ours(node) or rewrites.is_candidate(node)


def _is_not_mmcvs(node: onnx.NodeProto) -> bool:
    return node.domain != "mmcv"


def _cannot_run(node: onnx.NodeProto) -> bool:
    """Such a node passes through ours on its way to a standard form that does run."""
    return graphs.is_standard(node, "ConvTranspose") and rewrites.is_refused(
        graphs.attributes_of(node)
    )


def rewrite(
    model: onnx.ModelProto, report: Report, portable: bool, deconv: str, allow_tf32: bool = True
) -> onnx.ModelProto:
    result, replaced = model, len(report.replaced)
    if any(map(_is_relevant, (node for function in model.functions for node in function.node))):
        result = onnx.inliner.inline_local_functions(model)
    if any(map(_is_relevant, graphs.all_nodes(result))):
        # mmcv's nodes go first, since the types of everything after them are unknown until then.
        rewrites.to_plugins(result, report, deconv, allow_tf32, lambda node: node.domain == "mmcv")
        result = graphs.with_types(result)
        rewrites.to_plugins(
            result, report, deconv, allow_tf32, _cannot_run if portable else _is_not_mmcvs
        )
        result = graphs.with_types(result)
        if portable:
            result = to_standard(result, report)
    report.describe(result)
    return result if report.plugin_nodes or len(report.replaced) > replaced else model


def convert(
    source: files.PathLike, target: files.PathLike, *, portable: bool = False, deconv: str = "auto"
) -> Report:
    """Rewrites mmcv's nodes, MaxRoiPool, MaxPool with indices, MaxUnpool and ConvTranspose as ours.

    `deconv="auto"` takes only depthwise transposed convolutions and those that a runtime refuses.
    With `portable`, it goes the other way: ours and mmcv's nodes become standard operators.
    """
    check_deconv_policy(deconv)
    report = Report(str(target))
    with files.replacing(target) as draft:
        model = rewrite(files.load_model(source), report, portable, deconv)
        files.write_model(model, draft, files.has_external_data(source))
    return report
