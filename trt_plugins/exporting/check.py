"""Runs a written file against the model, and says exactly what was compared."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

from trt_plugins.errors import PluginError, first_line
from trt_plugins.exporting import inputs, rounding
from trt_plugins.exporting.subject import Call, Subject
from trt_plugins.onnx import graphs
from trt_plugins.onnx.report import Report
from trt_plugins.runtime.comparison import nonzero_errors
from trt_plugins.runtime.session import CPU, ort_session, quiet_options

# An error below this share of an output's largest value is the type's own rounding.
PRECISION = {"float32": 5e-5, "float16": 4e-3, "bfloat16": 3e-2}
# Beyond that, a file may be this many times as far off as the model is under its own rounding.
ROOM = 4
_NOISY_RUNS = 2
# If rounding alone moves an output by this share, comparing it shows nothing.
UNSTABLE = 0.2
_SWAMPED = "the model's own rounding or randomness changes it as much"
# Load errors that speak of this ONNX Runtime, not of the file.
_LIMITS_OF_THE_RUNTIME = ("NOT_IMPLEMENTED", "IR version", "under development", "official released")


def cpu_session(path: Path) -> Any:
    return ort_session(path, [CPU], quiet_options())


def _errors(actual: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """The largest error and the root of the mean square. NaN and infinity must sit in the same places."""
    if actual.shape != expected.shape:
        return np.inf, np.inf
    errors = nonzero_errors(actual, expected)
    return float(errors.max(initial=0)), float(np.linalg.norm(errors) / max(actual.size, 1) ** 0.5)


def _sizes(expected: np.ndarray) -> tuple[float, float]:
    """As `_errors`, of the finite values themselves."""
    finite = expected[np.isfinite(expected)]
    return _errors(finite, np.zeros_like(finite))


def _precision_of(model: ir.Model) -> str:
    types = {value.dtype for node in model.graph.all_nodes() for value in node.outputs}
    if ir.DataType.BFLOAT16 in types:
        return "bfloat16"
    return "float16" if ir.DataType.FLOAT16 in types else "float32"


class Check:
    """Fills in a report's fields about the check."""

    def __init__(self, subject: Subject, model: ir.Model, report: Report) -> None:
        self._subject, self._report = subject, report
        self._inputs, self._precision = graphs.graph_inputs(model), _precision_of(model)
        self._session: Any = None
        self._pairing: inputs.Pairing = ()
        # The outputs for which some run could have shown a difference, and why the others could not.
        self._compared: set[str] = set()
        self._not_compared: dict[str, str] = {}
        # For each input so far, the outputs that were too unstable on it.
        self._swamped: dict[str, list[str]] = {}

    def load(self, path: Path) -> bool:
        """False if this machine cannot run the file. Raises if no machine could."""
        try:
            self._session = cpu_session(path)
        except Exception as failure:
            message = first_line(failure)
            if self._precision == "bfloat16":
                message = f"ONNX Runtime has few bfloat16 kernels on the CPU: {message}"
            elif not (
                isinstance(failure, ModuleNotFoundError)
                or self._report.foreign_nodes
                or any(limit in str(failure) for limit in _LIMITS_OF_THE_RUNTIME)
            ):
                raise PluginError(f"the exported file is not valid: {message}") from None
            self._report.unchecked = message
        return self._session is not None

    def _run_file(self, call: Call, pairing: inputs.Pairing) -> dict[str, np.ndarray]:
        results = self._session.run(None, inputs.feed_for(self._inputs, pairing, call))
        outputs: dict[str, np.ndarray] = {}
        for info, result in zip(self._session.get_outputs(), results, strict=True):
            if isinstance(result, list):
                outputs |= {f"{info.name}[{at}]": y for at, y in enumerate(result)}
            elif result is not None:
                name = f"{info.name} {len(outputs)}" if info.name in outputs else info.name
                outputs[name] = result
        return outputs

    @staticmethod
    def _as_outputs(leaves: list[Any], count: int) -> list[np.ndarray]:
        """An exporter may write the numbers among a model's results as outputs too."""
        tensors = [y for y in leaves if isinstance(y, Tensor)]
        with_numbers = [y for y in leaves if isinstance(y, Tensor | int | float)]
        return [inputs.to_numpy(y) for y in (tensors if len(tensors) == count else with_numbers)]

    def _best_pairing(self, pairings: list[inputs.Pairing], call: Call) -> inputs.Pairing:
        if len(pairings) == 1:
            return pairings[0]
        call = inputs.fresh_like(call)
        expected = functools.cache(lambda: self._subject.run(call))

        def error(pairing: inputs.Pairing) -> float:
            try:
                actual = list(self._run_file(call, pairing).values())
                wanted = self._as_outputs(expected(), len(actual))
                return sum(_errors(*pair)[1] for pair in zip(actual, wanted, strict=True))
            except Exception:
                return np.inf

        return min(pairings, key=error)

    def _noisy_runs(self, call: Call, count: int) -> Iterator[list[np.ndarray]]:
        for seed in range(_NOISY_RUNS):
            mode = rounding.Rounding(self._precision, seed)
            noisy = call.with_leaves(mode.with_noise(call.leaves(), rounding.NOISE["float32"]))
            outputs = self._as_outputs(self._subject.run(noisy, mode), count)
            if len(outputs) == count:
                yield outputs

    def _compare(self, description: str, call: Call, leaves: list[Any], is_example: bool) -> None:
        report = self._report
        try:
            actual = self._run_file(call, self._pairing)
        except Exception as failure:
            if is_example:
                raise PluginError(f"the file fails on the example: {first_line(failure)}") from None
            report.departures.append(
                f"the file departs from the model on {description}: it fails ({first_line(failure)})"
            )
            return
        expected = self._as_outputs(leaves, len(actual))
        if len(expected) != len(actual):
            message = f"the file gives {len(actual)} outputs, but the model {len(expected)}"
            if is_example:
                raise PluginError(message)
            report.departures.append(f"the file departs from the model on {description}: {message}")
            return
        self._swamped[description] = []
        report.departures += [
            f"output '{name}' departs from the model's on {description}: it {departure}"
            for name, departure in self._departures(actual, expected, call, is_example)
        ]
        if len(self._swamped[description]) < len(actual):
            report.checked_on.append(description)

    def _departures(
        self,
        actual: dict[str, np.ndarray],
        expected: list[np.ndarray],
        call: Call,
        is_example: bool,
    ) -> list[tuple[str, str]]:
        """The name of each output that departs, and how it does."""
        noisy, found = functools.cache(lambda: list(self._noisy_runs(call, len(actual)))), []
        for at, ((name, got), wanted) in enumerate(zip(actual.items(), expected, strict=True)):
            departure = self._departure(
                name, got, wanted, lambda at=at: [run[at] for run in noisy()]
            )
            if (
                departure
                and is_example
                and got.shape != wanted.shape
                and self._precision == "float32"
            ):
                raise PluginError(f"output '{name}' of the file {departure}")
            if departure:
                found.append((name, departure))
        return found

    def _departure(self, name: str, got: np.ndarray, wanted: np.ndarray, noisy: Any) -> str | None:
        """How an output differs by more than rounding explains, if it does."""
        errors, sizes = _errors(got, wanted), _sizes(wanted)
        share = PRECISION[self._precision] if wanted.dtype.kind == "f" else 0
        if got.shape == wanted.shape and errors[0] == 0 and not np.isfinite(wanted).any():
            self._not_compared[name] = "it has no finite value" if wanted.size else "it is empty"
            return None
        self._report.max_difference = max(self._report.max_difference or 0, errors[0])
        allowed = [share * sizes[0]] * 2
        if errors[0] > allowed[0]:
            own = np.max([_errors(run, wanted) for run in noisy()] or [(0, 0)], axis=0)
            if own[1] > UNSTABLE * sizes[1] and (np.isfinite(errors[0]) or np.isinf(own[0])):
                self._not_compared[name] = _SWAMPED
                self._swamped[next(reversed(self._swamped))].append(name)
                return None
            allowed = [max(allowed[0], ROOM * error) for error in own]
        self._compared.add(name)
        if got.shape != wanted.shape:
            return f"has shape {list(got.shape)}, but the model's {list(wanted.shape)}"
        if errors[0] > allowed[0] or errors[1] > allowed[1]:
            return f"is off by up to {errors[0]:.3g}, on values up to {sizes[0]:.3g}"
        return None

    def _compare_first_taken(self, calls: Iterator[Call], kind: str) -> None:
        """The model may refuse inputs that were made up for it."""
        refusal = None
        for call in calls:
            try:
                leaves = self._subject.run(call)
            except Exception as error:
                refusal = refusal or error
                continue
            feed = inputs.feed_for(self._inputs, self._pairing, call)
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in feed.items())
            description = f"{kind} ({shapes})" if "size" in kind else kind
            self._compare(description, call, leaves, is_example=False)
            return
        if refusal:
            self._report.not_compared.append(
                f"{kind}: the model refused it ({first_line(refusal)})"
            )

    def run(self, call: Call, expected: list[Any], ranges: Mapping[str, tuple[int, Any]]) -> None:
        """`expected` is the model's result for the example `call`."""
        report, pairings = self._report, inputs.pairings(self._inputs, call)
        if not pairings:
            report.unchecked = "the file's inputs could not be matched with the example's"
            return
        self._pairing = self._best_pairing(pairings, call)
        self._compare("the example", call, expected, is_example=True)
        self._compare_first_taken(iter([inputs.fresh_like(call)]), "fresh inputs")
        resized = inputs.at_other_sizes(self._inputs, self._pairing, call, ranges)
        self._compare_first_taken(resized, "a second size")
        report.not_compared += [
            f"output '{name}': {reason}"
            for name, reason in self._not_compared.items()
            if name not in self._compared
        ]
        report.not_compared += [
            f"output '{name}' on {description}: {_SWAMPED}"
            for description, names in self._swamped.items()
            for name in names
            if name in self._compared
        ]
        if not self._compared:
            report.max_difference, report.checked_on = None, []
            report.unchecked = "nothing was compared, since no output could have shown a difference"
