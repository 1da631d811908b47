import torch

from export import mmdetection, recipe


def build(checkpoint: str | None = None) -> recipe.Recipe:
    """The CARAFE mask head of MMDetection's Mask R-CNN, for any number of pooled boxes."""
    head = mmdetection.detector(
        "carafe/mask-rcnn_r50_fpn-carafe_1x_coco.py", checkpoint
    ).roi_head.mask_head
    free = dict.fromkeys((0, 2, 3), recipe.FREE)
    return recipe.Recipe(
        head, lambda *size: (torch.randn(8, 256, *size),), (14, 14), {"dynamic_shapes": (free,)}
    )


if __name__ == "__main__":
    recipe.main(build)
