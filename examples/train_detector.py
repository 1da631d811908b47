"""Trains a small CARAFE Mask R-CNN on drawn shapes, and scores it in PyTorch and from its files.

It needs MMDetection and pycocotools: pip install --no-deps -r export/requirements.txt
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

import trt_plugins
from trt_plugins.detection.mmdetection import loading
from trt_plugins.detection.photos import PhotoDetector
from trt_plugins.onnx import storage

SIZE, WIDTH, BATCH = 128, 32, 4
CLASSES = ("ellipse", "rectangle", "triangle")
# How far apart the average precisions may be.
AGREEMENT = 0.005
#: A label, a score, a box and a mask of the whole picture.
Found = tuple[int, float, np.ndarray, np.ndarray]


class Scene(NamedTuple):
    rgb: np.ndarray
    labels: list[int]
    boxes: np.ndarray
    masks: np.ndarray


def draw_scene(random: np.random.Generator) -> Scene:
    """Up to three shapes in light colours, on dark noise. None covers another."""
    rgb, labels = random.integers(0, 90, (SIZE, SIZE, 3), np.uint8), []
    boxes, masks = [], list[np.ndarray]()
    for label in random.integers(0, len(CLASSES), 3).tolist():
        sides = random.integers(20, 60, 2)
        left, top = random.integers(0, SIZE - sides).tolist()
        right, bottom = left + int(sides[0]), top + int(sides[1])
        pen = ImageDraw.Draw(outline := Image.new("1", (SIZE, SIZE)))
        if CLASSES[label] == "triangle":
            pen.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], fill=1)
        else:
            getattr(pen, CLASSES[label])([left, top, right, bottom], fill=1)
        mask = np.asarray(outline)
        if not any((mask & other).any() for other in masks):
            rgb[mask] = random.integers(110, 256, 3)
            labels.append(label)
            boxes.append(outline.getbbox())
            masks.append(mask)
    return Scene(rgb, labels, np.array(boxes, np.float32), np.array(masks))


def small_mask_rcnn() -> Any:
    """MMDetection's own config, with narrow layers and few boxes."""
    changes: dict[str, dict[str, Any]] = {
        "backbone": {
            "depth": 18, "stem_channels": 16, "base_channels": 16, "frozen_stages": -1,
            "norm_eval": False, "init_cfg": None,
        },
        "neck": {"in_channels": [16, 32, 64, 128], "out_channels": WIDTH},
        "neck.upsample_cfg": {"compressed_channels": 8},
        "rpn_head": {"in_channels": WIDTH, "feat_channels": WIDTH},
        "rpn_head.anchor_generator": {"scales": [4]},
        "roi_head.bbox_roi_extractor": {"out_channels": WIDTH, "finest_scale": 20},
        "roi_head.mask_roi_extractor": {"out_channels": WIDTH, "finest_scale": 20},
        "roi_head.bbox_head": {"in_channels": WIDTH, "fc_out_channels": 128, "num_classes": 3},
        "roi_head.mask_head": {
            "in_channels": WIDTH, "conv_out_channels": WIDTH, "num_convs": 2, "num_classes": 3,
        },
        "roi_head.mask_head.upsample_cfg": {"compressed_channels": 8},
        "train_cfg.rpn_proposal": {"nms_pre": 100, "max_per_img": 100},
        "train_cfg.rcnn.sampler": {"num": 32},
        "test_cfg.rpn": {"nms_pre": 100, "max_per_img": 50},
        "test_cfg.rcnn": {"max_per_img": 10},
    }  # fmt: skip
    config = loading.read_config(
        "carafe/mask-rcnn_r50_fpn-carafe_1x_coco.py",
        {f"model.{part}": settings for part, settings in changes.items()},
    )
    config.test_dataloader.dataset.pipeline[1].scale = (SIZE, SIZE)
    config.test_dataloader.dataset.metainfo = {"classes": CLASSES}
    return loading.build(config)


def as_batch(scenes: list[Scene]) -> dict[str, list[Any]]:
    """As MMDetection's data loader would give them."""
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks
    from mmengine.structures import InstanceData

    facts = {"img_shape": (SIZE, SIZE), "ori_shape": (SIZE, SIZE), "scale_factor": (1.0, 1.0)}
    truths = [
        InstanceData(
            bboxes=torch.tensor(scene.boxes),
            labels=torch.tensor(scene.labels),
            masks=BitmapMasks(scene.masks.astype(np.uint8), SIZE, SIZE),
        )
        for scene in scenes
    ]
    return {
        "inputs": [torch.tensor(scene.rgb).permute(2, 0, 1).flip(0) for scene in scenes],
        "data_samples": [DetDataSample(metainfo=facts, gt_instances=truth) for truth in truths],
    }


def train(model: Any, steps: int, random: np.random.Generator) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.1)
    model.train()
    for step in range(1, steps + 1):
        batch = model.data_preprocessor(as_batch([draw_scene(random) for _ in range(BATCH)]), True)
        loss, _ = model.parse_losses(model(**batch, mode="loss"))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.eval()


def in_pytorch(model: Any) -> Callable[[Scene], list[Found]]:
    """MMDetection's own prediction."""

    @torch.no_grad()
    def find(scene: Scene) -> list[Found]:
        found = model.test_step(as_batch([scene]))[0].pred_instances.numpy()
        return list(zip(found.labels, found.scores, found.bboxes, found.masks, strict=True))

    return find


def from_file(path: Path) -> Callable[[Scene], list[Found]]:
    """As `trt-plugins detect` runs it."""
    detector, session = PhotoDetector(storage.load_model(path), path), trt_plugins.ort_session(path)
    names = [output.name for output in session.get_outputs()]

    def run(feed: Any) -> dict[str, np.ndarray]:
        return dict(zip(names, session.run(None, feed), strict=True))

    return lambda scene: [
        (found.label, found.score, found.box, found.mask.whole((SIZE, SIZE)))
        for found in detector.detect(run, scene.rgb, least_score=0)
        if found.mask is not None
    ]


def as_coco(found_by_scene: list[list[Found]]) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.mask import encode

    entries = [
        {
            "image_id": image,
            "category_id": int(label),
            "score": float(score),
            "bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()],
            "segmentation": encode(np.asfortranarray(mask, np.uint8)),
            "area": int(mask.sum()),
            "iscrowd": 0,
        }
        for image, found in enumerate(found_by_scene)
        for label, score, box, mask in found
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": at, "height": SIZE, "width": SIZE} for at in range(len(found_by_scene))],
        "categories": [{"id": label} for label in range(len(CLASSES))],
        "annotations": [entry | {"id": number} for number, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    return coco


def average_precisions(find: Callable[[Scene], list[Found]], scenes: list[Scene]) -> list[float]:
    """Of boxes and of masks, over COCO's ten overlaps."""
    from pycocotools.cocoeval import COCOeval

    truths = [
        [(label, 1.0, box, mask) for label, box, mask in zip(*scene[1:], strict=True)]
        for scene in scenes
    ]
    found, results = list(map(find, scenes)), []
    with contextlib.redirect_stdout(io.StringIO()):
        for kind in ("bbox", "segm"):
            evaluation = COCOeval(as_coco(truths), as_coco(found), kind)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
            results.append(float(evaluation.stats[0]))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--images", type=int, default=200, help="how many to score")
    parser.add_argument("--output", type=Path, help="a folder in which to keep the two files")
    given = parser.parse_args()
    if min(given.steps, given.images) < 20:
        parser.error("--steps and --images must be at least 20")
    torch.manual_seed(0)
    # MMDetection's CARAFE gets its gradient from our op.
    model = trt_plugins.accelerate(small_mask_rcnn())
    train(model, given.steps, np.random.default_rng(0))

    unseen = np.random.default_rng(1)
    scenes = [draw_scene(unseen) for _ in range(given.images)]
    rows = {"PyTorch": average_precisions(in_pytorch(model), scenes)}
    example = as_batch([draw_scene(unseen)])["inputs"][0][None].float()
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.output or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("float32", "float16"):
            path, dtype = folder / f"shapes_{name}.onnx", getattr(torch, name)
            print(trt_plugins.export(trt_plugins.detector(model), example, path, dtype=dtype))
            rows[f"{name} file"] = average_precisions(from_file(path), scenes)
    for name, (boxes, masks) in rows.items():
        print(f"{name}: box AP {boxes:.4f}, mask AP {masks:.4f}")
    spread = np.ptp(list(rows.values()), axis=0).max()
    print(f"They differ by up to {spread:.4f}")
    return int(spread > AGREEMENT)


if __name__ == "__main__":
    raise SystemExit(main())
