"""What `export` does differently for a detector."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import numpy as np
from torch import nn

from trt_plugins.detection import known, matching
from trt_plugins.errors import PluginError, first_line
from trt_plugins.exporting import check
from trt_plugins.exporting.subject import Call

_ADVICE = "export trt_plugins.detector(model) to get its detections"
# A pixel whose probability is at the threshold may fall either way.
_SHARE_OF_PIXELS = 1e-3


@contextlib.contextmanager
def pointing_to_detector(model: nn.Module) -> Iterator[None]:
    """Around the first run. A bare model of MMDetection either fails it, or gives its heads' maps."""
    if not known.inherits(model, "mmdet", "BaseDetector") or "forward" in vars(model):
        yield
        return
    name = type(model).__name__
    try:
        yield
    except Exception as error:
        raise PluginError(
            f"{name} does not run on tensors alone ({first_line(error)}): {_ADVICE}"
        ) from error
    warnings.warn(f"{name} is exported up to its heads' maps: {_ADVICE}", stacklevel=4)


class DetectionCheck(check.Check):
    """Pairs detections by label and overlap. Rounding may also move one across a threshold."""

    def _departures(
        self,
        actual: dict[str, np.ndarray],
        expected: list[np.ndarray],
        call: Call,
        is_example: bool,
    ) -> list[tuple[str, str]]:
        if [y.shape for y in actual.values()] != [y.shape for y in expected]:
            return super()._departures(actual, expected, call, is_example)
        # The file's outputs may have been given other names.
        names = dict(zip(self._subject.module.output_names, actual, strict=True))  # type: ignore[arg-type]
        model = dict(zip(names, expected, strict=True))

        def difference(outputs: list[np.ndarray]) -> matching.Difference:
            return matching.difference(dict(zip(names, outputs, strict=True)), model)

        found = self._detection_departures(
            difference(list(actual.values())),
            model,
            lambda: [difference(run) for run in self._noisy_runs(call, len(names))],
        )
        return [(names[name], departure) for name, departure in found]

    def _detection_departures(
        self,
        found: matching.Difference,
        model: matching.Outputs,
        noisy: Callable[[], list[matching.Difference]],
    ) -> list[tuple[str, str]]:
        if not found.total:
            self._not_compared["boxes"] = "nothing was detected, so give an image with objects"
            return []
        share = check.PRECISION[self._precision]
        allowed = {
            name: _SHARE_OF_PIXELS
            if model[name].dtype == bool
            else share * np.abs(model[name]).max()
            for name in found.errors
        }
        allowed_unpaired = 0
        if found.unpaired or any(found.errors[name] > allowed[name] for name in allowed):
            for own in noisy():
                if own.unpaired > check.UNSTABLE * found.total:
                    self._not_compared["boxes"] = "the model's own rounding changes its detections"
                    return []
                allowed_unpaired = max(allowed_unpaired, check.ROOM * own.unpaired)
                for name in allowed:
                    allowed[name] = max(allowed[name], check.ROOM * own.errors.get(name, 0))
        self._compared.add("boxes")
        self._report.max_difference = max(
            [self._report.max_difference or 0, *found.errors.values()]
        )
        departures = [
            (name, f"is off by up to {error:.3g} on the same detection")
            for name, error in found.errors.items()
            if error > allowed[name]
        ]
        if found.unpaired > allowed_unpaired:
            departures.append(
                (
                    "boxes",
                    f"differs in what is found: {found.unpaired} of the {found.total} detections "
                    "of both have no partner",
                )
            )
        return departures
