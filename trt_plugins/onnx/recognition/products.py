"""The finder of CARAFE and correlation, which are both sums of products of two tensors."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import carafe, correlation, formula, plans, regions
from trt_plugins.onnx.recognition.indexing import AssumeEqual, SplitIndex
from trt_plugins.onnx.recognition.operators import CASTS, REARRANGING, maker_of, op_of
from trt_plugins.onnx.recognition.polynomials import Polynomial
from trt_plugins.onnx.recognition.refusals import (
    OWN_SIZE,
    UNREADABLE,
    Keep,
    Unrelated,
    WrongSources,
)
from trt_plugins.onnx.recognition.regions import Flow, Region, Structure
from trt_plugins.onnx.recognition.search import Search
from trt_plugins.onnx.recognition.sizes import Sizes
from trt_plugins.onnx.recognition.terms import Variables

_MOST_RESULTS, _MOST_RESTARTS, _MOST_VOLUMES = 3, 16, 4


class _Disproved(Keep):
    """The region has our op's form, but not its values. Other sources would not change that."""


def find(search: Search) -> None:
    structure = Structure(search)
    for products in structure.pairs():
        with structure.flows(products) as flows:
            finder = _Finder(search, structure, products, flows)
            for members in _largest_sets(flows):
                finder.replace_or_report(members)


def _largest_sets(flows: dict[ir.Value, Flow]) -> list[int]:
    """Each set of products that meet in one value, and are part of no larger set."""
    sets = dict.fromkeys(flow.products for flow in flows.values() if flow.is_summed)
    largest: list[int] = []
    for members in sorted(sets, key=int.bit_count, reverse=True):
        if not any(members & other == members for other in largest):
            largest.append(members)
    return sorted(largest)


class _Finder:
    """For the products of one pair of tensors."""

    def __init__(
        self,
        search: Search,
        structure: Structure,
        products: list[ir.Node],
        flows: dict[ir.Value, Flow],
    ) -> None:
        self._search, self._structure, self._products, self._flows = (
            search,
            structure,
            products,
            flows,
        )

    def _ends(self, members: int) -> list[ir.Value]:
        """The values that hold just these products, and may hold windows too."""
        return [
            value
            for value, flow in self._flows.items()
            if flow.products == members and flow.is_summed and value.graph is not None
            if flow.has_window or members.bit_count() > 1
        ]

    def replace_or_report(self, members: int) -> None:
        if not (ends := self._ends(members)):
            return
        last = maker_of(ends[0])
        region = self._structure.region(ends[0], self._products, self._flows)
        roots = [self._structure.root(value)[0] for value in next(iter(region.products.values()))]
        is_weighted = last.op_type == "Add" or any(op_of(x.producer()) == "Softmax" for x in roots)
        call = "trt_plugins.ops." + ("carafe" if is_weighted else "correlation")
        with self._search.attempt(f"the products up to {graphs.label(last)}", call):
            try:
                self._replace(ends)
            except Keep:
                if not self._replace_parts(last):
                    raise

    def _replace_parts(self, last: ir.Node) -> bool:
        """A few whole volumes of one pair may be joined or added."""
        parts = self._search.fixed.data_inputs(last)
        if last.op_type not in ("Concat", "Add") or len(parts) > _MOST_VOLUMES:
            return False
        replaced = []
        for members in [self._flows[part].products for part in parts]:
            ends = [
                x
                for x in self._ends(members)
                if self._search.position(x.producer()) < self._search.position(last)
            ]
            try:
                self._replace(ends)
                replaced.append(members)
            except Keep:
                continue
        return bool(replaced)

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
                    plan, sizes = _prove(self._search.sizes, region, (first, second))
                    return plans.carry_out(plan, region, sizes, self._search)
                except Keep as reason:
                    reasons.append(reason)
                if isinstance(reasons[-1], _Disproved):
                    break
        raise min(reasons, key=_vagueness, default=Unrelated())


def _adds_nothing(node: ir.Node) -> bool:
    """Whether the node's result is one of our ops only if its input is."""
    if node.op_type in ("Mul", "Div"):
        return any(x is not None and x.size == 1 for x in map(graphs.constant_tensor, node.inputs))
    return node.op_type in (*REARRANGING, *CASTS)


def _vagueness(reason: Keep) -> int:
    kinds = (_Disproved, Keep, WrongSources, Unrelated)
    return kinds.index(type(reason))


def _with_equal_sources(sizes: Sizes, sources: Sequence[ir.Value]) -> Sizes:
    """A warped map has the size of its flow plus a grid, which is the other map's in all but name."""
    for at in itertools.count():
        free = [[x for x in sizes.shape(value) if isinstance(x, Polynomial)] for value in sources]
        if len(free[0]) != len(free[1]) or at >= len(free[0]):
            break
        if free[0][at] != free[1][at] and sizes.equal_unless_stretched(free[0][at], free[1][at]):
            sizes = sizes.assuming(free[0][at], free[1][at])
    return sizes


def _prove(sizes: Sizes, region: Region, sources: Sequence[ir.Value]) -> tuple[plans.Plan, Sizes]:
    """Raises Keep unless the region is one of our ops on these sources, at every size."""
    sizes, variables = _with_equal_sources(sizes, sources), Variables()
    for _ in range(_MOST_RESTARTS):
        try:
            found = formula.derive(sizes, region, sources, variables)
            plan = (carafe if carafe.resembles(found) else correlation).plan(found, sizes)
        except SplitIndex as request:
            variables.split(request.variable, request.factor)
        except AssumeEqual as request:
            sizes, variables = sizes.assuming(*request.sizes), Variables()
        except UNREADABLE as error:
            raise Keep(f"it could not be read ({error!r})") from None
        else:
            try:
                found.prove()
                if needed := regions.other_use(region):
                    raise Keep(f"'{needed.name}', inside it, is needed elsewhere too")
                plans.check_assumptions(plan, sizes)
            except Keep as reason:
                raise _Disproved(*reason.args) from None
            return plan, sizes
    raise Keep(OWN_SIZE)
