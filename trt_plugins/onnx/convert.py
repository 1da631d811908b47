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
        raise PluginError(f"deconv is {deconv!r}, expected one of {', '.join(rewrites.DECONV_POLICIES)}")


def _is_not_mmcvs(node: onnx.NodeProto) -> bool:
    return node.domain != "mmcv"


def _cannot_run(node: onnx.NodeProto) -> bool:
    """Such a node passes through ours on its way to a standard form that does run."""
    return graphs.is_standard(node, "ConvTranspose") and rewrites.is_refused(graphs.attributes_of(node))


def rewrite(model: onnx.ModelProto, report: Report, portable: bool, deconv: str, allow_tf32: bool = True) -> onnx.ModelProto:
    inside_functions = (node for function in model.functions for node in function.node)
    if any(graphs.is_ours(node) or rewrites.is_candidate(node) for node in inside_functions):
        model = onnx.inliner.inline_local_functions(model)
    if any(graphs.is_ours(node) or rewrites.is_candidate(node) for node in graphs.all_nodes(model)):
        # mmcv's nodes go first, since the types of everything after them are unknown until then.
        rewrites.to_plugins(model, report, deconv, allow_tf32, lambda node: node.domain == "mmcv")
        model = graphs.with_types(model)
        rewrites.to_plugins(model, report, deconv, allow_tf32, _cannot_run if portable else _is_not_mmcvs)
        model = graphs.with_types(model)
        if portable:
            model = to_standard(model, report)
    report.describe(model)
    return model


def convert(source: files.PathLike, target: files.PathLike, *, portable: bool = False, deconv: str = "auto") -> Report:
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
