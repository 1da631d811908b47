"""The finder of CARAFE and correlation, which are both sums of products of two tensors."""

import itertools
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import (
    plans,
    proving,
    regions,
    replacing,
)
from trt_plugins.onnx.recognition.operators import CASTS, REARRANGING, maker_of, op_of
from trt_plugins.onnx.recognition.refusals import (
    Disproved,
    Keep,
    Unrelated,
    WrongSources,
)
from trt_plugins.onnx.recognition.regions import FEWEST_TAPS, Flow, Region, Structure
from trt_plugins.onnx.recognition.search import Search
from trt_plugins.onnx.recognition.sizes import Sizes

# How many values are tried as a region's result, and how many volumes of one pair may be joined.
_MOST_RESULTS, _MOST_VOLUMES = 3, 4


def find(search: Search) -> None:
    structure = Structure(search)
    for products in structure.pairs():
        with structure.flows(products) as flows:
            finder = _Finder(search, structure, products, flows)
            for members in _largest_sets(flows):
                finder.replace_or_report(members)
            finder.report_loose_planes()


def may_find(search: Search) -> bool:
    """Whether the graph's structure leaves anything to try."""
    structure = Structure(search)
    for products in structure.pairs():
        with structure.flows(products) as flows:
            if any(map(_is_candidate, flows.values())):
                return True
    return False


def _is_candidate(flow: Flow) -> bool:
    return flow.is_summed and (flow.has_window or flow.products.bit_count() > 1)


def _largest_sets(flows: dict[ir.Value, Flow]) -> list[int]:
    """Each set of products that meet in one value, and are part of no larger set."""
    sets = dict.fromkeys(flow.products for flow in flows.values() if flow.is_summed)
    largest: list[int] = []
    for members in sorted(sets, key=int.bit_count, reverse=True):
        if not any(members & other == members for other in largest):
            largest.append(members)
    return sorted(largest)


@dataclass
class _Finder:
    """For the products of one pair of tensors."""

    _search: Search
    _structure: Structure
    _products: list[ir.Node]
    _flows: dict[ir.Value, Flow]

    def _ends(self, members: int, before: ir.Node | None = None) -> list[ir.Value]:
        """The values that hold just these products, and may hold windows too."""
        position = self._search.position
        return [
            value
            for value, flow in self._flows.items()
            if flow.products == members and _is_candidate(flow) and value.graph is not None
            if before is None or position(value.producer()) < position(before)
        ]

    def _attempt(self, last: ir.Node) -> AbstractContextManager[None]:
        product = next(node for node in self._products if node.graph is not None)
        roots = [self._structure.root(value)[0] for value in graphs.inputs_of(product)]
        is_weighted = last.op_type == "Add" or any(op_of(x.producer()) == "Softmax" for x in roots)
        call = "trt_plugins.ops." + ("carafe" if is_weighted else "correlation")
        return self._search.attempt(f"the products up to {graphs.label(last)}", call)

    def replace_or_report(self, members: int) -> None:
        if not (ends := self._ends(members)):
            return
        last = maker_of(ends[0])
        with self._attempt(last):
            try:
                self._replace(ends)
            except Keep as reason:
                if not self._replace_volumes(last, isinstance(reason, WrongSources)):
                    raise

    def report_loose_planes(self) -> None:
        """Shifted products that never meet in one value are a near miss too."""
        if any(flow.products.bit_count() >= FEWEST_TAPS for flow in self._flows.values()):
            return
        # The last value of each plane, and the node at which it leaves what can be followed.
        exits = {
            value: user
            for value, flow in self._flows.items()
            if value.graph is not None
            and (flow.has_window or (flow.is_summed and self._is_elementwise(value)))
            for user in value.consumers()
            if self._flows.keys().isdisjoint(user.outputs) and not regions.only_measures(user)
        }
        branching = [value for value, user in exits.items() if user.graph is not value.graph]
        if len(branching) >= FEWEST_TAPS or any(map(self._is_sliced_by_a_loop, exits)):
            with self._attempt(maker_of([*exits][-1])):
                raise Keep("it runs through a branch or a loop")
        elif len({self._flows[value].products for value in exits}) >= FEWEST_TAPS:
            first, *_, last = exits.values()
            with self._attempt(last):
                raise Keep(f"its products meet {graphs.label(first)} before they are joined")

    def _first_product(self, value: ir.Value) -> ir.Node:
        members = self._flows[value].products
        return self._products[(members & -members).bit_length() - 1]

    def _is_elementwise(self, value: ir.Value) -> bool:
        """Attention's heads are many products of one pair too, but by MatMul."""
        return self._first_product(value).op_type == "Mul" or maker_of(value).op_type == "ReduceSum"

    def _is_sliced_by_a_loop(self, value: ir.Value) -> bool:
        """Whether a subgraph slices an outer map at a place that it computes, as a scripted loop does."""
        operands = graphs.inputs_of(self._first_product(value))
        makers = [self._structure.root(x)[0].producer() for x in operands]
        return value.graph is not self._search.model.graph and any(
            node and op_of(node) == "Slice" and len(self._search.fixed.data_inputs(node)) > 1
            for node in makers
        )

    def _replace_volumes(self, last: ir.Node, may_divide: bool) -> bool:
        """A few whole volumes of one pair may be joined or added."""
        count = len(self._search.fixed.data_inputs(last))
        if last.op_type in ("Concat", "Add") and count <= _MOST_VOLUMES:
            return self._replace_inputs(last)
        if last.op_type == "Concat" and may_divide and count == len(last.inputs):
            for lengths in _divisions(count):
                with self._structure.divided(last, lengths, self._flows):
                    if self._are_inputs_ours(last):
                        return self._replace_inputs(last)
        return False

    def _input_sets(self, last: ir.Node) -> list[int]:
        return [self._flows[part].products for part in self._search.fixed.data_inputs(last)]

    def _are_inputs_ours(self, last: ir.Node) -> bool:
        try:
            for members in self._input_sets(last):
                self._plan(self._ends(members, last))
        except Keep:
            return False
        return True

    def _replace_inputs(self, last: ir.Node) -> bool:
        """Whether some were replaced, and none of the others is a near miss."""
        has_replaced = has_missed = False
        for members in self._input_sets(last):
            try:
                self._replace(self._ends(members, last))
                has_replaced = True
            except Keep as reason:
                has_missed |= not isinstance(reason, Unrelated)
        return has_replaced and not has_missed

    def _regions(self, ends: list[ir.Value]) -> list[Region]:
        """The smallest few. Those that are needed only for their results, if there are any."""
        closed: list[Region] = []
        shared: list[Region] = []
        covered: set[ir.Value] = set()
        for value in ends:
            node = maker_of(value)
            if len(closed) == _MOST_RESULTS:
                break
            if _adds_nothing(node) and set(node.inputs) & covered:
                covered.add(value)
            elif len(node.outputs) == 1:
                region = self._structure.region(value, self._products, self._flows)
                if regions.other_use(region):
                    shared.append(region)
                else:
                    closed.append(region)
                    covered.add(value)
        return closed or shared[:_MOST_RESULTS]

    def _replace(self, ends: list[ir.Value]) -> None:
        replacing.carry_out(*self._plan(ends), self._search)

    def _plan(self, ends: list[ir.Value]) -> tuple[plans.Plan, Region, Sizes]:
        """The first that is proved. Raises the most telling reason if there is none."""
        found = self._regions(ends)
        # Our own portable form sums a window after all the planes are joined.
        if len(found) > 1 and maker_of(found[1].result).op_type == "Conv":
            found[:2] = found[1], found[0]
        reasons: list[Keep] = []
        for region in found:
            sides = [self._structure.sources(region, side) for side in (0, 1)]
            pairs = sorted(
                itertools.product(*map(enumerate, sides)), key=lambda x: x[0][0] + x[1][0]
            )
            for (_, first), (_, second) in pairs:
                try:
                    plan, sizes = proving.prove(self._search.sizes, region, (first, second))
                    return plan, region, sizes
                except Keep as reason:
                    reasons.append(reason)
                if isinstance(reasons[-1], Disproved):
                    break
        raise min(reasons, key=_vagueness, default=Unrelated())


def _divisions(count: int) -> list[list[int]]:
    """How so many planes may be those of several volumes: equal ones, or two squares."""
    equal = [
        [count // parts] * parts for parts in range(2, _MOST_VOLUMES + 1) if count % parts == 0
    ]
    squares = [side * side for side in range(2, math.isqrt(count) + 1)]
    unequal = [[x, count - x] for x in squares if count - x in squares and 2 * x != count]
    return [lengths for lengths in equal + unequal if min(lengths) >= FEWEST_TAPS]


def _adds_nothing(node: ir.Node) -> bool:
    """Whether the node's result is one of our ops only if its input is."""
    if node.op_type in ("Mul", "Div"):
        return any(x is not None and x.size == 1 for x in map(graphs.constant_tensor, node.inputs))
    return node.op_type in (*REARRANGING, *CASTS)


def _vagueness(reason: Keep) -> int:
    kinds = (Disproved, Keep, WrongSources, Unrelated)
    return kinds.index(type(reason))
