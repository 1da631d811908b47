import torch
from torch import Tensor, nn
from torchvision.models.optical_flow import raft_large

from export import recipe
from trt_plugins.checkpoints import load_weights


class FinalFlow(nn.Module):
    def __init__(self, raft: nn.Module, updates: int) -> None:
        super().__init__()
        self.raft, self.updates = raft, updates

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self.raft(first, second, num_flow_updates=self.updates)[-1]


def build(checkpoint: str | None = None, updates: int = 12) -> recipe.Recipe:
    """torchvision's RAFT, on images in [-1, 1] whose sides are multiples of 8."""
    raft = raft_large()
    if checkpoint:
        load_weights(raft, checkpoint)
    sides = recipe.free_sides(8, least=16, most=512)
    return recipe.Recipe(
        FinalFlow(raft, updates),
        lambda *size: tuple(2 * torch.rand(1, 3, *size) - 1 for _ in "ab"),
        (440, 1024),
        {"dynamic_shapes": (sides, sides)},
    )


if __name__ == "__main__":
    recipe.main(build)
