"""The one rule for which values are black and white, in files, arrays and datasets alike."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass

import numpy as np

from dvdp.common.config import TrainConfig
from dvdp.common.progress import say
from dvdp.data.images import Bounds, Reading
from dvdp.data.units import Units

# Data of each depth has a range of its own, since one folder may hold all three.
BYTES, WORDS, OTHER = "uint8", "uint16", "other"
USUAL: dict[str, Bounds] = {BYTES: (0, 255), WORDS: (0, 65535), OTHER: (0, 1)}
# Data that stays below these is too dark to be using its type's range: labels, or 12 or 14 bits.
_LEAST_HIGH = {BYTES: 2**4, WORDS: 2**14}
_STRAYS = 0.005  # the share of bright values that may be only hot pixels or padding
_SLACK = 0.05  # of white; resampling overshoots
_LATER_SLACK = 0.25  # random transforms must not end a long run
_MOST_WIDTHS = 100  # of a given range, that the values may span


def depth_of(dtype: np.dtype) -> str:
    if dtype.kind not in "buif":
        raise TypeError(f"images must be numbers, got {dtype}")
    return {"u1": BYTES, "u2": WORDS}.get(dtype.str[1:], OTHER)


@dataclass(frozen=True)
class Extent:
    """Where values lie. The counts tell a few stray values from another range."""

    low: float = np.inf
    high: float = -np.inf
    count: int = 0
    negative: int = 0
    small: int = 0  # positive, but dark in the wider of the ranges in question
    large: int = 0

    @classmethod
    def of(cls, values: np.ndarray) -> "Extent":
        low, high = float(values.min()), float(values.max())
        if not np.isfinite((low, high)).all():
            raise ValueError("there are NaN or infinite values in the image data")
        if (depth := depth_of(values.dtype)) == BYTES:
            return cls(low, high, values.size)
        bright = values >= _LEAST_HIGH[WORDS] if depth == WORDS else values > 2
        negative, positive, large = (
            int(np.count_nonzero(part)) for part in (values < -_SLACK, values > 0, bright)
        )
        return cls(low, high, values.size, negative, positive - large, large)

    def __add__(self, other: "Extent") -> "Extent":
        counts = map(sum, zip(astuple(self)[2:], astuple(other)[2:], strict=True))
        return Extent(min(self.low, other.low), max(self.high, other.high), *counts)

    def __str__(self) -> str:
        return f"values run from {self.low:g} to {self.high:g}"

    def within(self, bounds: Bounds, slack: float = _SLACK) -> bool:
        margin = slack * max(map(abs, bounds))
        return bounds[0] - margin <= self.low and self.high <= bounds[1] + margin


class Survey:
    """Collects the extent of the data at each depth, and then decides its ranges."""

    def __init__(self, config: TrainConfig, reading: Reading) -> None:
        given = (-1, 1) if config.latents else config.value_range
        if config.value_range not in (None, given):
            raise ValueError("latents are used as they are: leave value_range unset")
        self.given, self.reading = (given[0], given[1]) if given else None, reading
        self.extents: dict[str, Extent] = {}
        self.dtypes: dict[str, np.dtype] = {}
        self._latents = config.latents

    def add(self, depth: str, extent: Extent, dtype: np.dtype) -> None:
        if self._latents and dtype.kind != "f":
            raise ValueError(f"latents must be floats, and the data is {dtype}")
        self.extents[depth] = self.extents.get(depth, Extent()) + extent
        self.dtypes[depth] = np.result_type(self.dtypes.get(depth, dtype), dtype)

    def units(self, ranges: Mapping[str, Bounds]) -> Units:
        """Those of the deepest data."""
        depth = max(self.dtypes, key=list(USUAL).index)
        return Units.of_values(self.dtypes[depth], ranges[depth], self.unbounded())

    def settled(self, depth: str) -> bool:
        """Whether more values of this depth could not change the decision."""
        high = self.extents.get(depth, Extent()).high
        return self.given is None and depth == BYTES and high >= _LEAST_HIGH[BYTES]

    def ranges(self) -> dict[str, Bounds]:
        return {depth: self._range(depth, extent) for depth, extent in self.extents.items()}

    def unbounded(self) -> bool:
        """Whether values pass both ends of the given range, as latents do."""
        if not self.given or not (extent := self.extents.get(OTHER)):
            return False
        if self._latents:
            return True
        margin = _SLACK * (self.given[1] - self.given[0])
        return extent.low < self.given[0] - margin and extent.high > self.given[1] + margin

    def _range(self, depth: str, extent: Extent) -> Bounds:
        if depth in self.reading.ranges:
            return self.reading.ranges[depth]
        if self._latents:
            return -1, 1
        if self.reading.first_rules:
            return self.given or _first_guess(depth, extent)
        guess, given = _guess(depth, extent), self.given
        shared = self.reading.shared_range or len(self.extents) > 1
        if given and not (shared and guess and _meant_for_others(given, depth, extent)):
            _check_given(given, depth, extent)
            if not extent.within(given):
                say(f"{extent}, beyond value_range; they are not clipped")
            return given
        if guess is None:
            raise ValueError(
                f"the images' {extent}, which leaves their range in doubt: "
                "set value_range (--value-range BLACK WHITE)"
                + ", or --latents if they are latents"
                * (extent.low < -1 < 1 < extent.high)
            )
        if given or depth == OTHER or guess != USUAL[depth]:
            say(f"{extent}: taking {guess[0]} as black, {guess[1]} as white")
        return guess


def _guess(depth: str, extent: Extent) -> Bounds | None:
    """The range, where the values leave no doubt."""
    flat = extent.low == extent.high
    if depth != OTHER:
        if (extent.low, extent.high) == (0, 1):
            return 0, 1
        bright = extent.high >= _LEAST_HIGH[depth] and extent.large >= _STRAYS * extent.small
        return USUAL[depth] if flat or bright else None
    if extent.within((0, 1)):
        return (0, 1) if flat or extent.high > 1 / 16 else None
    if extent.within((-1, 1)):
        least_negative = 0.01 if extent.low <= -0.5 else 0.25
        return (-1, 1) if extent.negative >= least_negative * extent.count else None
    # Values up to 3, say, are more likely standardised than very dark bytes.
    if extent.within((0, 255)) and extent.high > 32 and extent.large > 3 * extent.small:
        return 0, 255
    return None


def _first_guess(depth: str, extent: Extent) -> Bounds:
    if depth != OTHER:
        return USUAL[depth]
    return next((bounds for bounds in ((0, 1), (-1, 1)) if extent.within(bounds, 1e-3)), (0, 255))


def _meant_for_others(given: Bounds, depth: str, extent: Extent) -> bool:
    if depth == BYTES:
        return not (given[0] >= 0 and extent.high <= given[1] <= 256)
    return not 1 / 16 <= (extent.high - extent.low) / (given[1] - given[0]) <= 16


def _check_given(given: Bounds, depth: str, extent: Extent) -> None:
    too_narrow = extent.high - extent.low > _MOST_WIDTHS * (given[1] - given[0])
    if too_narrow or (depth == BYTES and not extent.high / 8 <= given[1] <= 2 * 255):
        raise ValueError(
            f"value_range {given[0]:g} {given[1]:g} does not suit "
            f"{'8-bit ' * (depth == BYTES)}images whose {extent}: "
            "give the values that are black and white in the data, or replace those far outside"
        )


def range_of_later(
    values: np.ndarray, ranges: Mapping[str, Bounds], given: Bounds | None
) -> Bounds:
    """The range of an image that the survey may not have seen. Raises if it does not suit."""
    depth, extent = depth_of(values.dtype), Extent.of(values)
    bounds = ranges.get(depth) or (USUAL[BYTES] if depth == BYTES else given or USUAL[depth])
    if bounds == given:
        _check_given(bounds, depth, extent)
    elif not extent.within(bounds, _LATER_SLACK):
        raise ValueError(
            f"its {extent}, but {bounds[0]:g} was taken as black and {bounds[1]:g} as white: "
            "scale all images alike, or start with value_range"
        )
    return bounds


def scaled(values: np.ndarray, bounds: Bounds) -> np.ndarray:
    """float32, with black at -1 and white at 1."""
    black, white = bounds
    return (values.astype(np.float32) - black) / ((white - black) / 2) - 1
