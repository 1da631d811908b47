"""The rows of workloads.toml."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.builders import BUILDERS, Workload

# Options that a description leaves out at these values.
_USUAL = {
    **dict.fromkeys(["groups", "group_size"], 1),
    **dict.fromkeys(["padding", "output_padding"], 0),
    **dict.fromkeys(["aligned", "along_x", "bias_and_relu", "ceil_mode"], False),
    **dict.fromkeys(["return_indices", "stored"], False),
    "dilation_patch": [1, 1],
    "first_shift": [0, 0],
}


def _joined(value: Any) -> str:
    return "×".join(map(str, value)) if isinstance(value, list) else str(value)


@dataclass
class Row:
    """A call of one op. The top of workloads.toml explains the fields."""

    name: str
    op: str
    shape: list[int]
    options: dict[str, Any] = field(default_factory=dict)
    target: dict[str, float] = field(default_factory=dict)
    tensor_cores: list[str] = field(default_factory=list)
    types: list[str] = field(default_factory=list)
    model: str = ""
    target_of: str = "floor"
    channels_last_target: float | None = None

    def dtypes(self) -> list[str]:
        return self.types or list(self.target) or ["float16", "float32"]

    def describe(self) -> str:
        """The shape and options, such as "2×64×56×128, patch size 9×9"."""
        parts = [_joined(self.shape) + (", from logits" if self.op == "carafe_logits" else "")]
        for name, value in self.options.items():
            if name == "percent_of_side":
                parts.append("each {} to {}% of a side".format(*value))
            elif name == "dilation_patch" and value == [1, -1]:
                parts.append("leftwards")
            elif name not in _USUAL or value != _USUAL[name]:
                label = name.replace("_", " ")
                parts.append(label if value is True else f"{label} {_joined(value)}")
        return ", ".join(parts)

    def build(self, dtype: str, device: str) -> Workload:
        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, device=device).to(getattr(torch, dtype))

        torch.manual_seed(0)
        return BUILDERS[self.op](random, self.shape, **self.options)


def rows(table: str, only: list[str] | None = None) -> list[Row]:
    """The rows of one table whose names contain any of `only`."""
    tables = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())
    result = []
    for name, keys in tables[table].items():
        if like := tables["gpu"].get(keys.pop("like", None)):
            doubled = {
                dtype: 2 * like["target"][dtype.removeprefix("b")]
                for dtype in keys.get("types", like["target"])
            }
            options = like.get("options", {}) | keys.get("options", {})
            keys = like | {"target": doubled} | keys | {"options": options}
        if not only or any(part in name for part in only):
            result.append(Row(name, **keys))
    return result
