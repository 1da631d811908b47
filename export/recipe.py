"""What the recipes share: their description and their command line."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import trt_plugins
from trt_plugins import files
from trt_plugins.errors import first_line

FREE = torch.export.Dim.DYNAMIC


def free_sides(multiple: int, least: int, most: int) -> dict[int, Any]:
    """An image's height and width, each `multiple` times a number from `least` to `most`."""
    return {
        axis: multiple * torch.export.Dim(name, min=least, max=most)
        for axis, name in ((2, "height"), (3, "width"))
    }


@dataclass
class Recipe:
    """A model or bound method, example inputs for an image size, and options for `export`."""

    model: Callable[..., Any]
    inputs: Callable[[int, int], tuple[Any, ...]]
    size: tuple[int, int]
    options: dict[str, Any] = field(default_factory=dict)

    def export(self, path: Any, size: tuple[int, int] | None = None, **settings: Any) -> Any:
        return trt_plugins.export(
            self.model, self.inputs(*(size or self.size)), path, **self.options, **settings
        )


def main(build: Callable[..., Recipe], variants: tuple[str, ...] = ()) -> None:
    parser = argparse.ArgumentParser(description=build.__doc__)
    if variants:
        parser.add_argument("variant", choices=variants)
    parser.add_argument("target")
    parser.add_argument("--checkpoint", help="trained weights; without them the weights are random")
    parser.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument("--portable", action="store_true")
    given = parser.parse_args()
    try:
        inputs = [given.checkpoint, *files.source_files([build, main])]
        files.refuse_overwriting_by_model(given.target, inputs)
        recipe = build(*([given.variant] if variants else []), checkpoint=given.checkpoint)
        report = recipe.export(
            given.target, given.size, dtype=getattr(torch, given.dtype), portable=given.portable
        )
    except Exception as error:  # Upstream's loaders raise anything for a damaged checkpoint.
        parser.exit(2, f"{parser.prog}: {type(error).__name__}: {first_line(error)}\n")
    print(report)
