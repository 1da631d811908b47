"""Finds our ops in a graph by their arithmetic, whatever code they were exported from."""

import importlib.util

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import lookups, products
from trt_plugins.onnx.recognition.refusals import Budget, OutOfTime
from trt_plugins.onnx.recognition.search import Search
from trt_plugins.onnx.report import Report

#: The processor time that one model's search may take.
BUDGET_SECONDS = 20
_FINDERS = (lookups.find, products.find)


def recognise(model: ir.Model, report: Report) -> None:
    """Replaces each region that is proved to be one of our ops, in place, and reports near misses."""
    if importlib.util.find_spec("onnxruntime") is None:
        report.kept.append(
            "all standard nodes: recognition by arithmetic was skipped, since ONNX Runtime is not installed"
        )
        return
    search = Search(model, report, Budget(BUDGET_SECONDS))
    try:
        for search.graph in list(model.graphs()):
            for find in _FINDERS:
                find(search)
    except OutOfTime:
        report.kept.append(
            f"the remaining nodes: recognition by arithmetic stopped at its budget of {BUDGET_SECONDS} s"
        )
    if search.has_changed:
        graphs.tidy(model)
