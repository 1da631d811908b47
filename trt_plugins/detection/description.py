"""What a detector's file records beside its graph, so that it can be run on a photo."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trt_plugins.errors import PluginError, first_line

METADATA_KEY = "trt_plugins.detector"
TORCHVISION, MMDETECTION = "torchvision", "mmdetection"


@dataclass
class Description:
    #: `TORCHVISION` takes RGB from 0 to 1, and `MMDETECTION` BGR from 0 to 255.
    framework: str
    #: By label. Empty if they are not known.
    class_names: list[str] = field(default_factory=list)
    #: How a photo is resized and padded, in order. Each has a "step", which `preparing.py` defines.
    steps: list[dict[str, Any]] = field(default_factory=list)
    #: The colour that fills the rest of a canvas, in the order and range of the input.
    background: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    #: A mask covers the pixels whose probability is at least this.
    mask_threshold: float = 0.5
    #: Whether masks have the size of the input already.
    pasted_masks: bool = False

    def as_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], path: object) -> "Description":
        if METADATA_KEY not in metadata:
            raise PluginError(
                f"{path} is not a detector's file: write one with `trt-plugins export-detector`, "
                "or export trt_plugins.detector(model)"
            )
        try:
            return cls(**json.loads(metadata[METADATA_KEY]))
        except (TypeError, ValueError) as error:
            raise PluginError(
                f"cannot read the detector's description in {path}: {first_line(error)}"
            ) from None
