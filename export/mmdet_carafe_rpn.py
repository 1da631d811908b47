import torch
from torch import Tensor, nn

from export import mmdetection, recipe


class Proposals(nn.Module):
    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.stages = nn.Sequential(*map(detector.get_submodule, ("backbone", "neck", "rpn_head")))

    def forward(self, image: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return self.stages(image)


def build(checkpoint: str | None = None) -> recipe.Recipe:
    """MMDetection's Faster R-CNN up to its RPN head, with the CARAFE neck. Sides are multiples of 64."""
    detector = mmdetection.detector("carafe/faster-rcnn_r50_fpn-carafe_1x_coco.py", checkpoint)
    sides = recipe.free_sides(64, least=2, most=64)
    return recipe.Recipe(
        Proposals(detector),
        lambda *size: (torch.randn(1, 3, *size),),
        (768, 1344),
        {"dynamic_shapes": (sides,)},
    )


if __name__ == "__main__":
    recipe.main(build)
