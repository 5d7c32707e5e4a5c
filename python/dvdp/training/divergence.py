"""Tells a lasting rise of the loss from its noise, and knows the last step before it."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import chain, pairwise
from typing import Any

# A loss is high above a multiple of its stage's lowest running mean: the smaller one once there is
# a suspicion, since a network that dies in a spike may settle not far above where it was.
_HIGH, _STILL_HIGH = 1.5, 1.2
# A network that has learnt its data by heart has harmless spikes far below this.
_FLOOR = 0.1
# A network that outputs zeros has about this loss.
_UNTRAINED = 1.0
# Each loss adds log2(loss / high) to the evidence, within bounds, so one outlier proves nothing.
# The logarithm's mean is below the mean's logarithm, so noise of any shape wears the evidence down.
_LEAST_BITS, _MOST_BITS = -1.0, 4.0
_SUSPECT_BITS, _ALARM_BITS = 3.0, 30.0
# The running mean spans at least so many steps and images.
_WINDOW_STEPS, _WINDOW_IMAGES = 32, 512
# A mean may by luck be low: by this many standard errors, or by half if it has this few images.
_LUCKY_ERRORS, _LUCKY_IMAGES = 2.0, 64


@dataclass
class _Stage:
    images: int = 0  # in the running mean
    mean: float = 0.0
    variance: float = 0.0  # of the mean
    lowest: float | None = None  # of `level`
    evidence: float = 0.0

    @property
    def level(self) -> float:
        """What the true mean is unlikely to exceed."""
        errors = _LUCKY_ERRORS * math.sqrt(self.variance)
        return self.mean * (1 + _LUCKY_IMAGES / self.images) + errors

    def add(self, loss: float, batch_size: int, suspect: bool) -> None:
        if self.lowest is not None:
            high = max((_STILL_HIGH if suspect else _HIGH) * self.lowest, _FLOOR)
            loss = min(loss, high * 2**_MOST_BITS)
            bits = math.log2(max(loss / high, 2**_LEAST_BITS))
            self.evidence = min(max(self.evidence + bits, 0), _ALARM_BITS)
        window = max(_WINDOW_STEPS * batch_size, _WINDOW_IMAGES)
        self.images = min(self.images + batch_size, window)
        weight = batch_size / self.images
        change = weight * (loss - self.mean)
        self.mean += change
        self.variance = (1 - weight) * ((1 - weight) * self.variance + change**2)

    def learn(self, suspect: bool) -> None:
        if self.lowest is None or self.level < self.lowest:
            self.lowest = self.level
        elif self.images < _WINDOW_IMAGES and not suspect and self.mean < _UNTRAINED:
            self.lowest = self.level  # The first few losses were lucky.

    @property
    def recovered(self) -> bool:
        usual = max(_STILL_HIGH * (self.lowest or math.inf), _FLOOR)
        return self.images > 0 and not self.evidence and self.level <= usual


class LossWatch:
    """Follows each stage's loss from `step` on. `state` is that of a checkpoint, if it has one."""

    def __init__(self, stages: int, step: int, state: dict[str, Any] | None = None) -> None:
        state = state or {"good_step": step, "risen": False, "stages": [{}] * stages}
        self.good_step: int = state["good_step"]  # the last whose weights are known to be good
        self.risen: bool = state["risen"]  # from the alarm until the loss is back where it was
        self._stages = [_Stage(**stage) for stage in state["stages"]]

    @classmethod
    def from_log(
        cls, stages: int, step: int, rows: Iterable[dict[str, Any]], batch_size: int
    ) -> "LossWatch":
        """For a checkpoint that has no state: the levels are those of the last log entries."""
        watch = cls(stages, step)
        for before, row in pairwise(chain([{"step": 0}], rows)):
            if row["step"] > step - _WINDOW_STEPS * stages:
                images = batch_size * max(1, (row["step"] - before["step"]) // stages)
                for number, stage in enumerate(watch._stages):
                    if (loss := row.get(f"loss_stage_{number}")) is not None:
                        stage.add(loss, images, suspect=False)
                        stage.learn(suspect=False)
        return watch

    def state(self) -> dict[str, Any]:
        stages = [asdict(stage) for stage in self._stages]
        return {"good_step": self.good_step, "risen": self.risen, "stages": stages}

    @property
    def _evidence(self) -> float:
        return sum(stage.evidence for stage in self._stages)

    @property
    def calm(self) -> bool:
        return not self.risen and not self._evidence

    def add(self, step: int, stage: int, loss: float, batch_size: int) -> None:
        self._stages[stage].add(loss, batch_size, self._evidence >= _SUSPECT_BITS)
        if self._evidence >= _ALARM_BITS:
            self.risen = True
            for each in self._stages:
                each.images = 0  # Recovery is judged by the losses that follow.
        elif self.risen:
            self.risen = not all(each.recovered for each in self._stages)
        else:
            self._stages[stage].learn(self._evidence >= _SUSPECT_BITS)
        # A stage's first loss had nothing to be compared with.
        if self.calm and all(each.images > batch_size for each in self._stages):
            self.good_step = step - 1  # A step's loss measures the weights of the step before.
