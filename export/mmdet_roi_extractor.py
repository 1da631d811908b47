from typing import Any

import torch

from export import mmdetection, recipe


def inputs(height: int, width: int) -> tuple[Any, ...]:
    count = height // 4
    corners = torch.rand(count, 2, 2).sort(1).values * torch.tensor([width, height])
    return [torch.randn(1, 1024, height // 16, width // 16)], torch.cat(
        [torch.zeros(count, 1), corners.flatten(1)], 1
    )


def build(checkpoint: str | None = None) -> recipe.Recipe:
    """The single-level ROI extractor of MMDetection's Faster R-CNN C4, with RoIPool."""
    layer = {
        "model.roi_head.bbox_roi_extractor.roi_layer": {
            "_delete_": True,
            "type": "RoIPool",
            "output_size": 14,
        }
    }
    detector = mmdetection.detector(
        "faster_rcnn/faster-rcnn_r50-caffe_c4-1x_coco.py", checkpoint, layer
    )
    # Upstream calls len() on the boxes, which fixes their count in the newer exporter.
    free = {"features": {2: "height", 3: "width"}, "boxes": {0: "count"}}
    options = {"dynamo": False, "input_names": list(free), "dynamic_axes": free}
    return recipe.Recipe(detector.roi_head.bbox_roi_extractor, inputs, (800, 1344), options)


if __name__ == "__main__":
    recipe.main(build)
