"""What the paper's experiments train and score, at each scale."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from dvdp.diffusion.solvers import GRID_POWERS, SAMPLERS


@dataclass(frozen=True)
class Scale:
    settings: dict[str, Any]  # of dvdp.train, over the tiny preset
    unit: int  # training steps between checkpoints
    samples: int
    reference: int
    feature_side: int
    features: str = "facebook/dinov2-small"
    step_counts: tuple[int, ...] = (10, 20, 50, 200)  # of the samplers
    seeds: tuple[int, ...] = (0, 1, 2)
    timed_steps: int = 300

    @property
    def steps(self) -> int:
        """How long the baseline and the ablations train."""
        return BASELINE_CURVE[-1] * self.unit


SCALES = {
    "cpu": Scale({}, unit=400, samples=512, reference=2000, feature_side=84),
    "gpu": Scale(
        {
            "size": 64,
            "width": 64,
            "multipliers": (1, 2, 2, 2),
            "blocks": 2,
            "attention_levels": (2,),
            "head_channels": 64,
            "batch_size": 128,
            "lr": 4e-4,
            "warmup_steps": 1000,
            "flip": True,
        },
        unit=5000,
        samples=5000,
        reference=10_000,
        feature_side=224,
    ),
}

# In units. A step with turning points is cheaper, so those runs go on for about as much time.
BASELINE_CURVE, CURVE = (1, 2, 3, 4, 5, 6), (2, 3, 4, 5, 6, 8, 10)

# Every arm is the paper's process with v-prediction, but for what it names.
PAPER = {"turning_points": (300, 600), "prediction": "v", "attenuation": "exp"}
BASELINE = "ddpm"
CONTENDERS: dict[str, dict[str, Any]] = {
    BASELINE: {"turning_points": ()},
    "dvdp": {},
    "dvdp-tuned": {"turning_points": (150, 350), "attenuation": "linear"},
}
ABLATIONS: dict[str, dict[str, Any]] = {
    "linear": {"attenuation": "linear"},
    "cosine": {"attenuation": "cosine"},
    "sdm": {"lambda_min": 1},
    "sdm-star": {"lambda_min": 1, "noise_adaptation": False},
    "dvdp-eps": {"prediction": "eps"},
    "early": {"turning_points": (150, 350)},
    "earliest": {"turning_points": (100, 200)},
    "planned": {},  # the turning points that `dvdp plan` recommends
    "one-more": {},  # the first two of those, and another 100 later
    # These three are made in experiments_variants.py.
    "stage-shares": {},
    "loss-weights": {},
    "told-stage": {},
}


class Training(NamedTuple):
    data: str
    arm: str
    seed: int

    def checkpoints(self, scale: Scale) -> list[int]:
        if self.arm in ABLATIONS:
            return [scale.steps]
        return [scale.unit * n for n in (BASELINE_CURVE if self.arm == BASELINE else CURVE)]


class Sampler(NamedTuple):
    sampler: str
    steps: int
    grid: str


class Trial(NamedTuple):
    """One set of samples, and the side at which its features are taken."""

    training: Training
    step: int
    sampler: Sampler
    side: int


Scores = dict[Trial, dict[str, float]]
FULL_SIDE = 224


def trainings(scale: Scale, data: str) -> list[Training]:
    repeated = [Training(data, arm, seed) for seed in scale.seeds for arm in CONTENDERS]
    return repeated + [Training(data, arm, scale.seeds[0]) for arm in ABLATIONS]


def final_trial(scale: Scale, training: Training, sampler: Sampler) -> Trial:
    return Trial(training, training.checkpoints(scale)[-1], sampler, scale.feature_side)


def sweep(scale: Scale, data: str, arm: str) -> list[Trial]:
    """The samplers on the first seed. The longest, which cost most, run on one arm alone."""
    counts = scale.step_counts if arm == "dvdp" else scale.step_counts[:-1]
    # Without turning points ddim* is ddim.
    names = [name for name in SAMPLERS if (arm, name) != (BASELINE, "ddim*")]
    training = Training(data, arm, scale.seeds[0])
    return [final_trial(scale, training, Sampler(*s)) for s in product(names, counts, GRID_POWERS)]


def best_sampler(scale: Scale, scores: Scores, data: str, arm: str, steps: int) -> Sampler:
    """The sweep's winner at this number of steps, or at the most that it tried."""
    trials = sweep(scale, data, arm)
    tried = min(steps, max(trial.sampler.steps for trial in trials))
    best = min((t for t in trials if t.sampler.steps == tried), key=lambda t: scores[t]["frechet"])
    return best.sampler._replace(steps=steps)


def ablation_samplers(scale: Scale) -> tuple[Sampler, Sampler]:
    """Our default, and the paper's."""
    _, few, more, _ = scale.step_counts
    return Sampler("dpm++sde", few, "uniform"), Sampler("ddim*", more, "uniform")


def ablation_trials(scale: Scale, data: str) -> Iterator[Trial]:
    """Every training, after the same number of steps."""
    for training, sampler in product(trainings(scale, data), ablation_samplers(scale)):
        yield Trial(training, scale.steps, sampler, scale.feature_side)


def training_curve(scale: Scale, scores: Scores, training: Training) -> list[Trial]:
    sampler = best_sampler(scale, scores, training.data, training.arm, scale.step_counts[1])
    return [Trial(training, n, sampler, scale.feature_side) for n in training.checkpoints(scale)]


def sampling_curve(scale: Scale, scores: Scores, training: Training) -> list[Trial]:
    best = [best_sampler(scale, scores, *training[:2], steps) for steps in scale.step_counts]
    return [final_trial(scale, training, sampler) for sampler in best]


def full_side_trial(scale: Scale, scores: Scores, data: str, arm: str) -> Trial:
    """The end of a training curve under `dvdp eval`'s resize, as a check on the cheap one."""
    last = training_curve(scale, scores, Training(data, arm, scale.seeds[0]))[-1]
    return last._replace(side=FULL_SIDE)


def first_trials(scale: Scale, data: str) -> list[Trial]:
    return [*ablation_trials(scale, data), *(t for a in CONTENDERS for t in sweep(scale, data, a))]


def later_trials(scale: Scale, scores: Scores, data: str) -> list[Trial]:
    """Those that use the winners of the first."""
    trials = [full_side_trial(scale, scores, data, arm) for arm in CONTENDERS]
    for arm, seed in product(CONTENDERS, scale.seeds):
        for curve in (training_curve, sampling_curve):
            trials += curve(scale, scores, Training(data, arm, seed))
    return trials
