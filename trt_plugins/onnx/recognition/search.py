"""What the finders share: the graph, its sizes, the budget and the report."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from trt_plugins.onnx import graphs, inference
from trt_plugins.onnx.recognition.operators import FixedValues, maker_of
from trt_plugins.onnx.recognition.refusals import Budget, Keep, Unrelated
from trt_plugins.onnx.recognition.sizes import Sizes
from trt_plugins.onnx.report import Report


class Search:
    """One search of a model. `graph` is the graph or subgraph whose turn it is."""

    def __init__(self, model: ir.Model, report: Report, budget: Budget) -> None:
        self.model, self.graph, self.report, self.budget = model, model.graph, report, budget
        self.fixed = FixedValues(model)
        self.has_changed = False
        self._positions: dict[ir.Node | None, float] = {
            node: at for at, node in enumerate(model.graph.all_nodes())
        }

    @functools.cached_property
    def sizes(self) -> Sizes:
        """The first use also fills in the model's types, which a search that finds nothing skips."""
        inference.infer_types(self.model)
        return Sizes(self.model, self.fixed, self.budget)

    def position(self, node: ir.Node | None) -> float:
        """Grows in running order. An input, which has no node, comes first."""
        return self._positions.get(node, -1)

    @contextlib.contextmanager
    def attempt(self, subject: str, call: str) -> Iterator[None]:
        """Turns a Keep into a line of the report, which names the call that does such work."""
        try:
            yield
        except Unrelated:
            pass
        except Keep as reason:
            self.report.kept.append(f"{subject}: {reason}. If it is meant as ours, call {call}")

    def insert_before(self, node: ir.Node, new_nodes: Sequence[ir.Node]) -> None:
        assert node.graph is not None
        node.graph.insert_before(node, new_nodes)
        self._register(new_nodes, node)

    def replace(
        self, old: ir.Value, new_nodes: Sequence[ir.Node], new: ir.Value, line: str = ""
    ) -> None:
        """Puts `new` in the place of `old`, the only result of its node, and drops what has died."""
        self._register(new_nodes, maker_of(old))
        self.sizes.inherit(old, new)
        graphs.replace([maker_of(old)], new_nodes, {old: new})
        self.has_changed = True
        if line:
            self.report.replaced.append(line)

    def _register(self, new_nodes: Sequence[ir.Node], follower: ir.Node) -> None:
        for at, node in enumerate(new_nodes):
            self.fixed.add(node)
            self._positions[node] = self.position(follower) - 0.5 / (at + 1)
