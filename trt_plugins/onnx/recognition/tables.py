"""Reads a constant tensor at an index that is not a number."""

import itertools
from fractions import Fraction

import numpy as np

from trt_plugins.onnx.recognition import indexing
from trt_plugins.onnx.recognition.cases import Case
from trt_plugins.onnx.recognition.indexing import Indices
from trt_plugins.onnx.recognition.polynomials import Expr, Number, simplest
from trt_plugins.onnx.recognition.refusals import Keep

# Past this many straight pieces, a row of numbers is no pattern.
_MOST_PIECES = 256


def exact(number: object) -> Number:
    if isinstance(number, int | np.integer | np.bool_):
        return int(number)
    if not np.isfinite(as_float := float(number)):  # type: ignore[arg-type]
        raise Keep("it holds a constant that is not finite")
    return simplest(Fraction(as_float))


def _digits(row: np.ndarray) -> list[tuple[int, int]] | None:
    """A guess at the length and the slope of each digit of the row's index."""
    if len(row) == 1:
        return []
    slope = int(row[1] - row[0])
    bends = np.flatnonzero(np.diff(row) != slope)
    period = int(bends[0]) + 1 if bends.size else len(row)
    higher = None if len(row) % period else _digits(row[::period])
    return None if higher is None else [*higher, (period, slope)]


class Table:
    """Every element is compared with the formula that stands for it."""

    def __init__(self, array: np.ndarray) -> None:
        for axis in range(array.ndim):
            first = array.take([0], axis)
            array = first if (array == first).all() else array
        with np.errstate(invalid="ignore"):
            whole = array.astype(np.int64)
        self._is_whole = bool((whole == array).all())
        self._array = whole if self._is_whole else array
        self._parts: dict[int, Table] = {}
        self._formula = self._fit() if self._is_whole else None

    def _fit(self) -> list[list[tuple[int, int]]] | None:
        array, formula = self._array, []
        for axis in range(array.ndim):
            digits = _digits(array[(0,) * axis + (slice(None),) + (0,) * (array.ndim - axis - 1)])
            if digits is None:
                return None
            formula.append(digits)
        rows = [slope * np.arange(length) for length, slope in itertools.chain(*formula)]
        expected = np.reshape(sum(np.ix_(*rows), array.flat[0]), array.shape)
        return formula if np.array_equal(expected, array) else None

    def read(self, index: Indices, case: Case) -> list[tuple[Case, Expr]]:
        if self._formula is not None:
            found: list[tuple[Case, Expr]] = [(case, int(self._array.flat[0]))]
            for at, digits in zip(index, self._formula, strict=True):
                lengths, slopes = [x for x, _ in digits], [x for _, x in digits]
                found = [
                    (inner, sum((x * slope for x, slope in zip(parts, slopes, strict=True)), total))
                    for outer, total in found
                    for inner, parts in indexing.unflatten(at, lengths, outer)
                ]
            return found
        varying = [axis for axis, size in enumerate(self._array.shape) if size > 1]
        if not varying:
            return [(case, exact(self._array.flat[0]))]
        if len(varying) == 1:
            return self._read_row(index[varying[0]], case)
        axis = min(varying, key=self._array.shape.__getitem__)
        return [
            found
            for inner, at in indexing.all_values(index[axis], case)
            if 0 <= at < self._array.shape[axis]
            for found in self._part(axis, int(at)).read(index, inner)
        ]

    def _part(self, axis: int, at: int) -> "Table":
        if at not in self._parts:
            self._parts[at] = Table(self._array.take([at], axis))
        return self._parts[at]

    def _read_row(self, at: Expr, case: Case) -> list[tuple[Case, Expr]]:
        """One case for each straight piece."""
        row, start, found = self._array.ravel(), 0, []
        for _ in range(_MOST_PIECES):
            rest = row[start:]
            is_ramp = self._is_whole and len(rest) > 2 and rest[2] - rest[1] == rest[1] - rest[0]
            slope = int(rest[1] - rest[0]) if is_ramp else 0
            bends = np.flatnonzero(np.diff(rest) != slope)
            length = int(bends[0]) + 1 if bends.size else len(rest)
            inside, _ = case.sort([at - start, start + length - 1 - at])
            found += [(inner, exact(rest[0]) + (at - start) * slope) for inner in inside]
            start += length
            if start == len(row):
                return found
        raise Keep("it holds a table of numbers that follow no pattern")
