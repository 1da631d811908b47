"""One attempt at one region: that it is one of our ops on two given sources."""

from collections.abc import Sequence

import onnx_ir as ir

from trt_plugins.onnx.recognition import (
    carafe,
    correlation,
    formula,
    indexing,
    plans,
    polynomials,
    regions,
)
from trt_plugins.onnx.recognition.assumptions import Assumptions
from trt_plugins.onnx.recognition.indexing import AssumeEqual, SplitIndex
from trt_plugins.onnx.recognition.operators import op_of
from trt_plugins.onnx.recognition.polynomials import Number
from trt_plugins.onnx.recognition.refusals import (
    OWN_SIZE,
    UNREADABLE,
    Disproved,
    Keep,
    Unrelated,
    WrongSources,
)
from trt_plugins.onnx.recognition.regions import Region
from trt_plugins.onnx.recognition.sizes import Sizes
from trt_plugins.onnx.recognition.terms import Variables

_MOST_RESTARTS = 16
# Every dynamic axis has this size where element counts are compared.
_LARGE_SIZE = 4096


def _repeats_pixels(sizes: Sizes, region: Region, sources: Sequence[ir.Value]) -> bool:
    """Whether a pixel may be used at several shifts. Attention's windows only tile their map."""
    if len(region.products) > 1:
        return True

    def count(value: ir.Value) -> Number:
        return polynomials.evaluate(indexing.count(sizes.shape(value)), lambda _: _LARGE_SIZE)

    (operands,) = region.products.values()
    return any(
        2 * count(x) > 3 * count(source) for x, source in zip(operands, sources, strict=True)
    )


def prove(sizes: Sizes, region: Region, sources: Sequence[ir.Value]) -> tuple[plans.Plan, Sizes]:
    """Raises Keep unless the region is one of our ops on these sources, at every size."""
    if _repeats_pixels(sizes, region, sources):
        return _prove_by_digits(sizes, region, sources)
    # A band may be cut from the products of all pairs. It is a near miss only if it has our form.
    if any(regions.is_window(node) and node.op_type != "Concat" for node in region.nodes):
        try:
            return _prove_by_digits(sizes, region, sources)
        except Disproved:
            raise
        except Keep:
            pass
    raise Unrelated


def _prove_by_digits(
    sizes: Sizes, region: Region, sources: Sequence[ir.Value]
) -> tuple[plans.Plan, Sizes]:
    """Starts again whenever an index must be split, or two sizes must be taken for equal."""
    assumptions, variables = Assumptions(sizes, region, sources), Variables()
    assumptions.match_stretched_sizes()
    for _ in range(_MOST_RESTARTS):
        try:
            found = formula.derive(assumptions.sizes, region, sources, variables)
            plan = (carafe if carafe.resembles(found) else correlation).plan(
                found, assumptions.sizes
            )
        except SplitIndex as request:
            variables.split(request.variable, request.factor)
        except AssumeEqual as request:
            assumptions.grant(request)
            variables = Variables()
        except UNREADABLE as error:
            raise Keep(f"it could not be read ({error!r})") from None
        else:
            try:
                found.prove()
                if needed := regions.other_use(region):
                    raise Keep(f"'{needed.name}', inside it, is needed elsewhere too")
                assumptions.settle(plan, found, variables)
            except Keep as reason:
                # What is wrong with a padded source says less than what is wrong with its padding.
                is_padded = any(op_of(value.producer()) == "Pad" for value in sources)
                raise (WrongSources if is_padded else Disproved)(*reason.args) from None
            return plan, assumptions.sizes
    raise Keep(OWN_SIZE)
