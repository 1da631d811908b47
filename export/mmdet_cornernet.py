import torch

from export import mmdetection, recipe


def build(checkpoint: str | None = None) -> recipe.Recipe:
    """MMDetection's CornerNet, up to its heat maps, embeddings and offsets. Sides are multiples of 128."""
    detector = mmdetection.detector(
        "cornernet/cornernet_hourglass104_8xb6-210e-mstest_coco.py", checkpoint
    )
    sides = {
        axis: 128 * torch.export.Dim(name, min=2, max=32)
        for axis, name in ((2, "height"), (3, "width"))
    }
    return recipe.Recipe(
        detector,
        lambda *size: (torch.randn(1, 3, *size),),
        (512, 512),
        {"dynamic_shapes": (sides,)},
    )


if __name__ == "__main__":
    recipe.main(build)
