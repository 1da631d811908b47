import torch

from export import recipe
from models.networks import SegNet


def build(checkpoint: str | None = None) -> recipe.Recipe:
    """A SegNet in stock PyTorch, for any image size."""
    model = SegNet(stock=True)
    if checkpoint:
        model.load_state_dict(torch.load(checkpoint, map_location="cpu"))
    sides = {2: recipe.FREE, 3: recipe.FREE}
    return recipe.Recipe(
        model, lambda *size: (torch.rand(1, 3, *size),), (360, 480), {"dynamic_shapes": (sides,)}
    )


if __name__ == "__main__":
    recipe.main(build)
