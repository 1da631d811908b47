import torch

from export import recipe
from models.networks import SegNet
from trt_plugins.checkpoints import load_weights


def build(checkpoint: str | None = None) -> recipe.Recipe:
    """A SegNet in stock PyTorch, for any image size."""
    model = SegNet(stock=True)
    if checkpoint:
        load_weights(model, checkpoint)
    sides = {2: recipe.FREE, 3: recipe.FREE}
    return recipe.Recipe(
        model, lambda *size: (torch.rand(1, 3, *size),), (360, 480), {"dynamic_shapes": (sides,)}
    )


if __name__ == "__main__":
    recipe.main(build)
