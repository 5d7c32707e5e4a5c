"""The result file of the paper's experiments, which is also what they resume from."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from dvdp.common.files import atomic_path
from training.plan import Sampler, Scale, Scores, Training, Trial

FORMAT = 1


def _trial_row(trial: Trial) -> dict[str, Any]:
    place = {"step": trial.step, "side": trial.side}
    return trial.training._asdict() | place | trial.sampler._asdict()


def _split(row: dict[str, Any]) -> tuple[Trial, dict[str, float]]:
    training, sampler = (kind(*map(row.pop, kind._fields)) for kind in (Training, Sampler))
    return Trial(training, row.pop("step"), sampler, row.pop("side")), row


@dataclass
class Results:
    scale: Scale
    machine: dict[str, Any] = field(default_factory=dict)
    minutes: float = 0.0  # of wall-clock time, over all starts
    # Each data set's protocol, and its seconds for a training step of each arm.
    data: dict[str, dict[str, Any]] = field(default_factory=dict)
    scores: Scores = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Results":
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored.pop("format") != FORMAT:
            raise ValueError(f"{path} is not in format {FORMAT}")
        stored["scale"] = Scale(**stored["scale"])
        stored["scores"] = dict(map(_split, stored["scores"]))
        return cls(**stored)

    def has_scale(self, scale: Scale) -> bool:
        return json.dumps(asdict(self.scale)) == json.dumps(asdict(scale))

    def write(self, path: Path) -> None:
        head = {"format": FORMAT} | vars(self) | {"scale": asdict(self.scale), "scores": []}
        rows = ",\n".join(json.dumps(_trial_row(t) | self.scores[t]) for t in sorted(self.scores))
        with atomic_path(path) as draft:
            # One line for each trial.
            draft.write_text(json.dumps(head, indent=1).removesuffix("]\n}") + f"\n{rows}\n]}}\n")
