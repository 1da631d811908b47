import torch

from export import recipe

VARIANTS = ("pwcnet", "flownetc", "raft")


def build(variant: str, checkpoint: str | None = None) -> recipe.Recipe:
    """ptlflow's PWC-Net, FlowNetC or RAFT, at one image size. They take and give dicts."""
    import ptlflow

    model = ptlflow.get_model(variant, ckpt_path=checkpoint)
    return recipe.Recipe(
        model, lambda *size: ({"images": torch.rand(1, 2, 3, *size)},), (448, 1024)
    )


if __name__ == "__main__":
    recipe.main(build, VARIANTS)
