"""Shape ranges for an engine, in trtexec's and Polygraphy's spelling."""

import re
from collections.abc import Mapping, Sequence

import onnx

from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs

Shape = tuple[int, ...]
Ranges = Mapping[str, Sequence[Sequence[int]]]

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
        shapes |= {
            entry[1].strip("'"): tuple(map(int, re.findall(r"\d+", entry[2]))) for entry in entries
        }
    return shapes


def combine(
    least: Mapping[str, Shape], usual: Mapping[str, Shape], most: Mapping[str, Shape]
) -> Ranges:
    """A bound that is left out takes the usual shape, and that in turn the largest or the smallest."""
    usual = {**least, **most, **usual}
    return {
        name: (least.get(name, shape), shape, most.get(name, shape))
        for name, shape in usual.items()
    }


def check_names(model: onnx.ModelProto, given: Mapping[str, object]) -> None:
    names = [info.name for info in graphs.graph_inputs(model)]
    if unknown := [name for name in given if name not in names]:
        raise PluginError(
            f"the model has no input '{unknown[0]}'; its inputs are {', '.join(names)}"
        )


def check_ranges(model: onnx.ModelProto, ranges: Ranges) -> None:
    check_names(model, ranges)
    for info in graphs.graph_inputs(model):
        sizes = graphs.sizes_of(info)
        if info.name not in ranges:
            if None in sizes:
                raise PluginError(
                    f"input '{info.name}' has the dynamic shape {list(sizes)}, and no (min, opt, max) range was given"
                )
            continue
        bounds = ranges[info.name]
        if len(bounds) != 3 or any(
            not isinstance(shape, Sequence) or len(shape) != len(sizes) for shape in bounds
        ):
            raise PluginError(
                f"the range of input '{info.name}' is {bounds}, expected (min, opt, max) of rank {len(sizes)}"
            )
        for axis, (fixed, least, usual, most) in enumerate(zip(sizes, *bounds, strict=True)):
            if not 0 <= least <= usual <= most or (
                fixed is not None and not least == most == fixed
            ):
                expected = (
                    "0 <= min <= opt <= max" if fixed is None else f"the model's fixed size {fixed}"
                )
                raise PluginError(
                    f"axis {axis} of input '{info.name}' has the range {least}, {usual}, {most}, expected {expected}"
                )
