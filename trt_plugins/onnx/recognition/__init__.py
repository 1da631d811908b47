"""Finds our ops in a graph by their arithmetic, whatever code they were exported from.

The words that its modules share:

    fixed value  One that does not depend on the data: a constant, or what comes of constants and shapes.
    source       One of the two tensors that our node would take.
    region       The nodes from the products of two sources to the value that gathers them all.
    digit        One factor of an index. A reshape of 81 planes to 9 x 9 splits their index in two.
    case         What is assumed of sizes and indices in one branch of a proof: a pixel is in the border, say.
    piece        An element of a tensor, or a zero, in one case.
    term         What an element of the region's result is, in one case.
    plan         The node of ours that a region was proved to be, with the reshapes around it.
    near miss    A region that looks like one of our ops and is not. The report says why.
"""

import importlib.util

import onnx_ir as ir

from trt_plugins.errors import PluginError
from trt_plugins.onnx import functions, graphs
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
    budget = Budget(BUDGET_SECONDS)
    _inline_if_needed(model, report, budget)
    search = Search(model, report, budget)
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


def _inline_if_needed(model: ir.Model, report: Report, budget: Budget) -> None:
    """A region may span several local functions. They stay unless there may be one."""
    if not model.functions:
        return
    trial = model.clone()
    try:
        functions.inline(trial, lambda _: True)
    except PluginError as error:
        report.kept.append(f"the local functions were not searched: {error}")
        return
    search = Search(trial, report, budget)
    for search.graph in trial.graphs():
        if products.may_find(search):
            return functions.inline(model, lambda _: True)
