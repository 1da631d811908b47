"""Finds, by the graph's structure alone, the places where windows of two tensors are multiplied."""

import contextlib
import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import movement, norms
from trt_plugins.onnx.recognition.operators import (
    ACTIVATIONS,
    CASTS,
    MEASURING,
    REARRANGING,
    maker_of,
    op_of,
    sums_by_convolution,
)
from trt_plugins.onnx.recognition.search import Search

# No proof gets past these, but a region that holds one deserves a line in the report.
_SPOILING = (
    *("Clip", "Abs", "Round", "Neg", "Relu", "LeakyRelu", "Tanh", "Max", "Min", "Pow", "Sqrt"),
    *("QuantizeLinear", "DequantizeLinear"),
)
_WITH_A_CONSTANT = ("Mul", "Div", "Add", "Sub")
_SUMMING = ("ReduceSum", "ReduceMean", "AveragePool")
_WINDOWING = ("Pad", "Concat", "ScatterND", "GridSample", "Conv", "GatherElements", "GatherND")
#: Fewer products than this, added up, are a rotation or a blend.
FEWEST_TAPS = 4
_MOST_SOURCES = 7


class Flow(NamedTuple):
    """What has gone into a value that comes of products."""

    #: A bit for each product of the pair.
    products: int
    is_summed: bool
    has_window: bool


@dataclass
class Region:
    """Products of one pair of tensors, and the value that gathers them all."""

    result: ir.Value
    #: The two operands of each product, always in the pair's order.
    products: dict[ir.Node, tuple[ir.Value, ir.Value]]
    #: The nodes from the products to the result.
    nodes: set[ir.Node]


def is_window(node: ir.Node) -> bool:
    if node.op_type != "Gather":
        return node.op_type in _WINDOWING
    indices = graphs.constant_tensor(node.inputs[1])
    return indices is None or indices.size > 1


def only_measures(node: ir.Node, depth: int = 8) -> bool:
    """Whether only a shape comes of the node, as when PyTorch slices a volume before assigning to it."""
    if op_of(node) in MEASURING:
        return True
    if not depth or op_of(node) not in ("Slice", "Gather", "Expand", *REARRANGING):
        return False
    result = node.outputs[0]
    return not result.is_graph_output() and all(
        only_measures(x, depth - 1) for x in result.consumers()
    )


class Structure:
    """One graph's products, and the ways to them and from them."""

    def __init__(self, search: Search) -> None:
        self._search, self._fixed = search, search.fixed
        self._roots: dict[ir.Value, tuple[ir.Value, bool]] = {}

    def passed_on(self, node: ir.Node | None) -> list[ir.Value]:
        """The data that a node hands on element by element. None of it, for any other node."""
        op = op_of(node)
        if node is None or node.graph is not self._search.graph:
            return []
        data = self._fixed.data_inputs(node)
        if op in ("Concat", "ScatterND", "ScatterElements", "Where"):
            return data
        if len(data) == 1 and op in (*CASTS, *_SPOILING, *_WITH_A_CONSTANT):
            return data
        if data == list(node.inputs[:1]) and movement.moves(node):
            return data
        return data[:1] if norms.chain_of(node, self._fixed) else []

    def root(self, wanted: ir.Value) -> tuple[ir.Value, bool]:
        """The tensor that a value is made of, and whether windows may be cut on the way."""
        waiting = [wanted]
        while waiting:
            value = waiting[-1]
            earlier = [] if value in self._roots else self.passed_on(value.producer())
            if missing := [x for x in earlier if x not in self._roots]:
                waiting += missing
                continue
            found = [self._roots[x] for x in earlier]
            if len({root for root, _ in found}) == 1:
                has_window = is_window(maker_of(value)) or any(flag for _, flag in found)
                self._roots[value] = found[0][0], has_window
            self._roots.setdefault(waiting.pop(), (value, False))
        return self._roots[wanted]

    def _operands(self, node: ir.Node) -> list[ir.Value]:
        """The two factors of a product, or the two terms of a difference that loses its sign."""
        if op_of(node) in ("Abs", "Pow") and op_of(graphs.inputs_of(node)[0].producer()) == "Sub":
            node = maker_of(graphs.inputs_of(node)[0])
        elif op_of(node) not in ("Mul", "MatMul", "Einsum"):
            return []
        data = self._fixed.data_inputs(node)
        is_pair = len(node.inputs) == len(set(data)) == 2
        return data if is_pair and not norms.chain_of(node, self._fixed) else []

    def pairs(self) -> list[list[ir.Node]]:
        """The products, sorted by the pair of tensors that they come of."""
        found: dict[frozenset[ir.Value], list[ir.Node]] = {}
        for node in self._search.graph:
            if operands := self._operands(node):
                found.setdefault(frozenset(self.root(x)[0] for x in operands), []).append(node)
        return list(found.values())

    def _flow_through(self, node: ir.Node, flows: dict[ir.Value, Flow]) -> Flow | None:
        op, data = op_of(node), self._fixed.data_inputs(node)
        # Sampling a volume is a lookup, which has a finder of its own.
        if op == "GridSample" or only_measures(node) or any(value not in flows for value in data):
            return None
        sums = (
            op in _SUMMING or (op in ("Add", "Sum") and len(data) > 1) or sums_by_convolution(node)
        )
        if not (sums or op in ACTIVATIONS or self.passed_on(node)):
            return None
        products = 0
        for value in data:
            products |= flows[value].products
        is_blend = op in ("Add", "Sum") and products.bit_count() < FEWEST_TAPS
        return Flow(
            products,
            (sums and not is_blend) or all(flows[value].is_summed for value in data),
            any(flows[value].has_window for value in data) or (not sums and is_window(node)),
        )

    @contextlib.contextmanager
    def flows(self, products: list[ir.Node]) -> Iterator[dict[ir.Value, Flow]]:
        """Each value that comes of these products alone, in running order.

        Meanwhile, a run of planes that shares a Concat with other tensors has one of its own.
        """
        flows: dict[ir.Value, Flow] = {}
        waiting: list[tuple[float, int, ir.Node]] = []
        seen, added = set(products), []

        def note(node: ir.Node, flow: Flow) -> None:
            for value in node.outputs:
                flows[value] = flow
                for user in value.consumers():
                    if user not in seen and user.graph is node.graph:
                        seen.add(user)
                        heapq.heappush(waiting, (self._search.position(user), len(seen), user))

        for number, node in enumerate(products):
            if node.graph is not None:
                has_window = any(self.root(value)[1] for value in self._operands(node))
                note(node, Flow(1 << number, node.op_type in ("MatMul", "Einsum"), has_window))
        try:
            while waiting:
                *_, node = heapq.heappop(waiting)
                runs = self._separate_runs(node, flows) if op_of(node) == "Concat" else []
                added += runs
                for inner in runs or [node]:
                    if flow := self._flow_through(inner, flows):
                        note(inner, flow)
            yield flows
        finally:
            for node in added:
                _merge_back(node)

    def _separate_runs(self, concat: ir.Node, flows: dict[ir.Value, Flow]) -> list[ir.Node]:
        if all(value in flows for value in self._fixed.data_inputs(concat)):
            return []
        runs = [
            list(run)
            for _, run in itertools.groupby(graphs.inputs_of(concat), key=flows.__contains__)
        ]
        planes = [
            all(x in flows and flows[x].is_summed for x in run) and len(run) > 1 for run in runs
        ]
        return self._join(concat, runs, planes)

    def _join(
        self, concat: ir.Node, runs: list[list[ir.Value]], chosen: list[bool]
    ) -> list[ir.Node]:
        """Gives each chosen run of a Concat's inputs a Concat of its own."""
        operands: list[ir.Value] = []
        added = []
        for run, is_chosen in zip(runs, chosen, strict=True):
            if is_chosen:
                node = ir.Node("", "Concat", run, concat.attributes.values(), name=concat.name)
                node.outputs[0].type = run[0].type
                self._search.insert_before(concat, [node])
                added.append(node)
            operands += node.outputs if is_chosen else run
        _set_inputs(concat, operands)
        return added

    @contextlib.contextmanager
    def divided(
        self, concat: ir.Node, lengths: list[int], flows: dict[ir.Value, Flow]
    ) -> Iterator[None]:
        """Meanwhile, the Concat joins runs of these lengths, each of which has its own."""
        planes = iter(graphs.inputs_of(concat))
        runs = [list(itertools.islice(planes, length)) for length in lengths]
        added = self._join(concat, runs, [True] * len(runs))
        for node in added:
            if flow := self._flow_through(node, flows):
                flows[node.outputs[0]] = flow
        try:
            yield
        finally:
            for node in added:
                _merge_back(node)

    def region(
        self, result: ir.Value, products: list[ir.Node], flows: dict[ir.Value, Flow]
    ) -> Region:
        nodes, waiting, known = set(), [result], set(products)
        while waiting:
            if (node := maker_of(waiting.pop())) not in nodes:
                nodes.add(node)
                waiting += [] if node in known else [x for x in node.inputs if x in flows]
        operands = {node: self._operands(node) for node in products if node in nodes}
        first = self.root(next(iter(operands.values()))[0])[0]
        ordered = {
            node: (a, b) if self.root(a)[0] is first else (b, a)
            for node, (a, b) in operands.items()
        }
        return Region(result, ordered, nodes)

    def sources(self, region: Region, side: int) -> list[ir.Value]:
        """The tensors that every way to one side's operands crosses, the likeliest first."""
        frontier = {operands[side] for operands in region.products.values()}
        found: list[ir.Value] = []
        is_new = True
        while len(found) < _MOST_SOURCES:
            value = max(frontier, key=lambda x: self._search.position(x.producer()))
            is_alone, earlier = len(frontier) == 1, self.passed_on(value.producer())
            if is_alone and is_new:
                found.append(value)
            if not earlier or self.root(value)[0] is value:
                break
            frontier = frontier - {value} | set(earlier)
            is_new = not is_alone or op_of(value.producer()) not in REARRANGING
        return sorted(found, key=lambda value: op_of(value.producer()) == "Pad")


def other_use(region: Region) -> ir.Value | None:
    """A value inside the region that is needed outside it too."""
    for value in (value for node in region.nodes for value in node.outputs):
        users = (user for user in value.consumers() if user not in region.nodes)
        is_needed = value.is_graph_output() or not all(map(only_measures, users))
        if is_needed and value is not region.result:
            return value
    return None


def _set_inputs(node: ir.Node, values: list[ir.Value]) -> None:
    node.resize_inputs(len(values))
    for at, value in enumerate(values):
        node.replace_input_with(at, value)


def _merge_back(run: ir.Node) -> None:
    if run.graph is not None:
        (concat,) = run.outputs[0].consumers()
        parts = [
            graphs.inputs_of(run) if x.producer() is run else [x] for x in graphs.inputs_of(concat)
        ]
        _set_inputs(concat, list(itertools.chain(*parts)))
        run.graph.remove(run, safe=True)
