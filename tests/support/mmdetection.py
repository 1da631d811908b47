"""MMDetection's own configs, made small, and its own prediction in our form."""

import sys
from unittest import mock

import torch
import torchvision

from models import stock
from models.calibration import calibrating
from support import detectors
from trt_plugins.detection.mmdetection import loading

CONFIGS = {
    "faster": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "roi_pool": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "soft_nms": "faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco.py",
    "carafe_mask": "carafe/mask-rcnn_r50_fpn-carafe_1x_coco.py",
    "cascade_mask": "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py",
    "retinanet": "retinanet/retinanet_r50_fpn_1x_coco.py",
    "fcos": "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py",
    "atss": "atss/atss_r50_fpn_1x_coco.py",
    "fsaf": "fsaf/fsaf_r50_fpn_1x_coco.py",
    "cornernet": "cornernet/cornernet_hourglass104_8xb6-210e-mstest_coco.py",
    "centripetalnet": "centripetalnet/centripetalnet_hourglass104_16xb6-crop511-210e-mstest_coco.py",
    "centernet": "centernet/centernet_r18-dcnv2_8xb16-crop512-140e_coco.py",
}
SMALL = {
    "num_classes": 3,
    "num_convs": 1,
    "stacked_convs": 1,
    "fc_out_channels": 32,
    "compressed_channels": 8,
    "nms_pre": 60,
    "max_per_img": 40,
    "corner_topk": 70,
    "topk": 20,
}
WIDTHS = ("in_channels", "out_channels", "feat_channels", "conv_out_channels")


def shrink(part):
    for item in part if isinstance(part, list) else []:
        shrink(item)
    if not isinstance(part, dict):
        return
    part.pop("init_cfg", None)
    for key, value in part.items():
        shrink(value)
        part[key] = 32 if key in WIDTHS and value in (64, 256) else SMALL.get(key, value)
    if part.get("type") == "SingleRoIExtractor":
        part["finest_scale"] = 12
    if part.get("type") == "AnchorGenerator" and "scales" in part:
        part["scales"] = [3]


def config(name):
    settings = loading.read_config(CONFIGS.get(name, name))
    model = settings.model
    shrink(model)
    if model.backbone.type == "HourglassNet":
        model.backbone.update(
            downsample_times=2,
            num_stacks=1,
            stage_channels=[32] * 3,
            stage_blocks=[1] * 3,
            feat_channel=32,
        )
        model.bbox_head.num_feat_levels = 1
    else:
        model.backbone.update(depth=18, base_channels=4, stem_channels=4)
        model.neck.in_channels = [4, 8, 16, 32]
    if name == "centernet":
        model.neck.update(in_channels=32, num_deconv_filters=(16, 16, 32))
    if name == "roi_pool":
        model.roi_head.bbox_roi_extractor.roi_layer = {"type": "RoIPool", "output_size": 7}
    if name == "cascade_mask":
        model.roi_head.bbox_head[1].reg_class_agnostic = True
    if "roi_head" in model:
        model.test_cfg.rcnn.score_thr = 0.7
    return settings


def build(name):
    torch.manual_seed(0)
    model = loading.build(config(name))
    with calibrating(model):
        own_prediction(model, **inputs(["astronaut", "coffee"], [(128, 128)] * 2))
    with torch.no_grad():
        # Random heads give boxes without an inside, and corners that never point to their middle.
        for key, parameter in model.named_parameters():
            if "centripetal_shift.0.1." in key:
                parameter.mul_(0.1).add_(1.7 * key.endswith("bias"))
            if key.endswith("wh_head.2.bias"):
                parameter += 3
        if name == "fcos":
            model.bbox_head.conv_reg.bias += 2.5
    return model


def inputs(names, sizes, centred=False):
    """Photos of these sizes on one canvas, whose unused part holds a colour that must not count."""
    images = torch.full((len(names), 3, *map(max, zip(*sizes, strict=True))), 200.0)
    for canvas, name, (height, width) in zip(images, names, sizes, strict=True):
        canvas[:, :height, :width] = 255 * detectors.photo(name, height, width).flip(0)
    scales = torch.tensor([[0.5, 0.625], [1.25, 2.0], [1.0, 1.0]])[: len(names)]
    border = torch.tensor([[3.0, 60, 7, 70], [9, 50, 2, 90], [0, 64, 0, 64]])[: len(names)]
    given = {"images": images, "sizes": torch.tensor(sizes), "scales": scales}
    return given | {"border": border} if centred else given


def nms(boxes, scores, iou_threshold, offset):
    return torchvision.ops.nms(boxes + torch.tensor([0, 0, offset, offset]), scores, iou_threshold)


def softnms(boxes, scores, dets, iou_threshold, sigma, min_score, method, offset):
    assert offset == 0 and method in (1, 2)
    scores, order = scores.clone(), []
    while scores.max() > -1:
        order.append(best := int(scores.argmax()))
        dets[len(order) - 1] = torch.cat([boxes[best], scores[best, None]])
        overlaps = torchvision.ops.box_iou(boxes[best, None], boxes)[0].nan_to_num()
        linear = torch.where(overlaps >= iou_threshold, 1 - overlaps, 1)
        scores *= linear if method == 1 else torch.exp(-(overlaps**2) / sigma)
        scores[best] = -1
        scores[scores < min_score] = -1
    return torch.tensor(order)


def roi_align_forward(x, rois, output, *_, spatial_scale, sampling_ratio, aligned, **__):
    size = output.shape[2:]
    output.copy_(torchvision.ops.roi_align(x, rois, size, spatial_scale, sampling_ratio, aligned))


def roi_pool_forward(x, rois, output, _, spatial_scale, **__):
    output.copy_(stock.roi_pool(x, rois, output.shape[2:], spatial_scale, "mmcv"))


def plain_kernels():
    """In place of mmcv's, so that the reference shares neither NMS nor pooling with `detector`."""
    kernels = nms, softnms, roi_align_forward, roi_pool_forward
    return mock.patch.multiple(sys.modules["mmcv._ext"], **{f.__name__: f for f in kernels})


def as_dict(instances):
    found = {"boxes": instances.bboxes, "scores": instances.scores, "labels": instances.labels}
    return found | {"masks": instances.masks} if "masks" in instances else found


def own_prediction(model, images, sizes, scales, border=None):
    from mmdet.structures import DetDataSample

    data = {"inputs": [], "data_samples": []}
    for at, ((height, width), (x, y)) in enumerate(
        zip(sizes.tolist(), scales.tolist(), strict=True)
    ):
        facts = {
            "img_shape": (height, width),
            "ori_shape": (round(height / y), round(width / x)),
            "scale_factor": (x, y),
            "border": [0] * 4 if border is None else border[at].tolist(),
        }
        data["inputs"].append(images[at, :, :height, :width])
        data["data_samples"].append(DetDataSample(metainfo=facts))
    with torch.no_grad(), plain_kernels():
        return [as_dict(sample.pred_instances) for sample in model.test_step(data)]
