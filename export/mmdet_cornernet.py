from typing import Any

import torch
from torch import Tensor, nn

from export import mmdetection, recipe


class HeadMaps(nn.Module):
    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, inputs: Tensor) -> Any:
        return self.detector(inputs, mode="tensor")


def build(checkpoint: str | None = None) -> recipe.Recipe:
    """MMDetection's CornerNet, up to its heat maps, embeddings and offsets. Sides are multiples of 128."""
    detector = mmdetection.detector(
        "cornernet/cornernet_hourglass104_8xb6-210e-mstest_coco.py", checkpoint
    )
    sides = recipe.free_sides(128, least=2, most=32)
    return recipe.Recipe(
        HeadMaps(detector),
        lambda *size: (torch.randn(1, 3, *size),),
        (512, 512),
        {"dynamic_shapes": (sides,)},
    )


if __name__ == "__main__":
    recipe.main(build)
