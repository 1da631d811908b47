"""Shape ranges for an engine, in trtexec's and Polygraphy's spelling."""

import math
import os
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs

Shape = tuple[int, ...]
Ranges = Mapping[str, Sequence[Sequence[int]]]

_LARGEST_SIZE = 2**31 - 1
# Generating an input takes a float64 copy beside the input itself.
_BYTES_PER_GENERATED_VALUE = 12
_ENTRY = re.compile(r"('[^']+'|[^,]+?):(\[\s*\d+(?:\s*,\s*\d+)*\s*\]|\d+(?:x\d+)*)(?:,|$)")


def parse_shapes(words: Sequence[str]) -> dict[str, Shape]:
    """Reads `a:1x3x8x8,b:4x5` and `a:[1,3,8,8] b:[4,5]`. A name may hold colons, and be quoted."""
    shapes: dict[str, Shape] = {}
    for word in words:
        entries = list(_ENTRY.finditer(word))
        if not entries or "".join(entry[0] for entry in entries) != word:
            raise PluginError(
                f"cannot read the shape {word!r}: expected name:1x3x8x8 or name:[1,3,8,8]"
            )
        for entry in entries:
            sizes = [float(digits) for digits in re.findall(r"\d+", entry[2])]
            if max(sizes) > _LARGEST_SIZE:
                raise PluginError(f"the shape of {entry[1]} has a size above {_LARGEST_SIZE}")
            shapes[entry[1].strip("'")] = tuple(map(int, sizes))
    return shapes


def check_memory(shapes: Mapping[str, Shape]) -> None:
    """Refuses to generate inputs that this machine could not hold."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    counts = [math.prod(max(size, 1) for size in shape) for shape in shapes.values()]
    if sum(counts) * _BYTES_PER_GENERATED_VALUE > memory:
        listed = ", ".join(f"{name}:{list(shape)}" for name, shape in shapes.items())
        raise PluginError(f"the inputs {listed} do not fit in {memory / 2**30:.0f} GiB of memory")


def combine(
    least: Mapping[str, Shape], usual: Mapping[str, Shape], most: Mapping[str, Shape]
) -> Ranges:
    """A bound that is left out takes the usual shape, and that in turn the largest or the smallest."""
    usual = {**least, **most, **usual}
    return {
        name: (least.get(name, shape), shape, most.get(name, shape))
        for name, shape in usual.items()
    }


def check_names(model: ir.Model, given: Mapping[str, object]) -> None:
    names = [graphs.name_of(info) for info in graphs.graph_inputs(model)]
    if unknown := [name for name in given if name not in names]:
        raise PluginError(
            f"the model has no input '{unknown[0]}'; its inputs are {', '.join(names)}"
        )


def check_shapes(model: ir.Model, shapes: Mapping[str, Shape]) -> None:
    """Each shape must have its input's rank and fixed sizes."""
    check_names(model, shapes)
    for value in graphs.graph_inputs(model):
        if (given := shapes.get(graphs.name_of(value))) is not None:
            graphs.check_shape(value, given)


def check_ranges(model: ir.Model, ranges: Ranges) -> None:
    check_names(model, ranges)
    for info in graphs.graph_inputs(model):
        name, sizes = graphs.name_of(info), graphs.sizes_of(info)
        if name not in ranges:
            if None in sizes:
                raise PluginError(
                    f"input '{name}' has the dynamic shape {list(sizes)}, and no (min, opt, max) range was given"
                )
            continue
        bounds = ranges[name]
        if len(bounds) != 3 or any(
            not isinstance(shape, Sequence) or len(shape) != len(sizes) for shape in bounds
        ):
            raise PluginError(
                f"the range of input '{name}' is {bounds}, expected (min, opt, max) of rank {len(sizes)}"
            )
        for axis, (fixed, least, usual, most) in enumerate(zip(sizes, *bounds, strict=True)):
            if not 0 <= least <= usual <= most or (
                fixed is not None and not least == most == fixed
            ):
                expected = (
                    "0 <= min <= opt <= max" if fixed is None else f"the model's fixed size {fixed}"
                )
                raise PluginError(
                    f"axis {axis} of input '{name}' has the range {least}, {usual}, {most}, expected {expected}"
                )
