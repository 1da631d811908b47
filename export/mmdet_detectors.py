from typing import Any

import torch

import trt_plugins
from export import recipe
from trt_plugins.detection.mmdetection import loading

ROI_POOL = {"_delete_": True, "type": "RoIPool", "output_size": 7}
# name: (one of mmdet's configs, changes to it)
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "carafe_faster_rcnn": ("carafe/faster-rcnn_r50_fpn-carafe_1x_coco.py", {}),
    "carafe_mask_rcnn": ("carafe/mask-rcnn_r50_fpn-carafe_1x_coco.py", {}),
    "roi_pool_faster_rcnn": (
        "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
        {"model.roi_head.bbox_roi_extractor.roi_layer": ROI_POOL},
    ),
    "cornernet": ("cornernet/cornernet_hourglass104_8xb6-210e-mstest_coco.py", {}),
}


def build(variant: str, checkpoint: str | None = None) -> recipe.Recipe:
    """A whole detector of MMDetection, from images to detections. Batch and image size are free."""
    model = loading.build(loading.read_config(*VARIANTS[variant]), checkpoint)

    def inputs(height: int, width: int) -> tuple[Any, ...]:
        images, sizes = 255 * torch.rand(2, 3, height, width), torch.tensor([[height, width]] * 2)
        border = [torch.tensor([[0.0, height, 0, width]] * 2)] if variant == "cornernet" else []
        return images, sizes, torch.ones(2, 2), *border

    free = [dict.fromkeys((0, 2, 3) if x.dim() == 4 else (0,), recipe.FREE) for x in inputs(1, 1)]
    size = (383, 511) if variant == "cornernet" else (384, 512)
    return recipe.Recipe(trt_plugins.detector(model), inputs, size, {"dynamic_shapes": free})


if __name__ == "__main__":
    recipe.main(build, tuple(VARIANTS))
