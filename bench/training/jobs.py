"""One training, one score or one timing of the paper's experiments."""

import json
import statistics
import time
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import dvdp
from common.machine import has_bfloat16
from dvdp.common.hardware import PRECISIONS
from dvdp.common.ranks import choose_device
from dvdp.data.image_output import to_bytes
from dvdp.data.images import Images
from dvdp.evaluation.features import dinov2
from dvdp.evaluation.inputs import Selection, open_set
from dvdp.evaluation.scores import Judge
from dvdp.planning.advice import plan
from dvdp.runs.folder import RunFolder
from training import variants
from training.plan import ABLATIONS, CONTENDERS, PAPER, Scale, Training, Trial

SCORES = ("frechet", "kid", "kid_error", "precision", "recall")
SAMPLING_BATCH = 128
_TIMED_ROUNDS = 3


@dataclass
class Lab:
    """The runs on one set of images."""

    scale: Scale
    source: Path
    folder: Path

    def __post_init__(self) -> None:
        self._judges: dict[int, Judge] = {}

    @cached_property
    def device(self) -> torch.device:
        return choose_device(None)

    @cached_property
    def precision(self) -> str:
        return "bf16" if has_bfloat16(self.device) else "fp32"

    @cached_property
    def images(self) -> Images:
        config = dvdp.TrainConfig.from_preset(conditional=False, **self.scale.settings)
        self.folder.mkdir(parents=True, exist_ok=True)
        return open_set(self.source, config, self.folder / "cache")

    @cached_property
    def advice(self) -> list[int]:
        return plan(self.source, measure=False, **self.scale.settings)["recommended"]

    @cached_property
    def _real(self) -> tuple[Selection, Selection]:
        """The reference, and other real images, whose score is the best that samples can get."""
        order = np.random.default_rng(0).permutation(len(self.images))
        others = min(self.scale.samples, len(order) // 4)
        parts = order[others:][: self.scale.reference], order[:others]
        return Selection(self.images, np.sort(parts[0])), Selection(self.images, np.sort(parts[1]))

    def _judge(self, side: int) -> Judge:
        if side not in self._judges:
            features = dinov2(self.scale.features, self.device, side, PRECISIONS[self.precision])
            self._judges[side] = Judge(features, self._real[0])
        return self._judges[side]

    def _options(self, training: Training) -> dict[str, Any]:
        """The arguments of `dvdp.train`."""
        settings = self.scale.settings | PAPER | (CONTENDERS | ABLATIONS)[training.arm]
        if training.arm == "planned":
            settings["turning_points"] = self.advice
        elif training.arm == "one-more":
            points = self.advice[:2]
            settings["turning_points"] = [*points, max(points, default=0) + 100]
        settings |= {"seed": training.seed, "precision": self.precision, "conditional": False}
        settings |= {"preview_every": 0, "tensorboard": False}
        config = dvdp.TrainConfig.from_preset(**settings)
        model = variants.network(training.arm, config, self.images.shape[0])
        shapes = {field.name for field in fields(dvdp.UNetConfig)} if model else ()
        return {k: v for k, v in settings.items() if k not in shapes} | {"model": model}

    def _run_folder(self, training: Training) -> RunFolder:
        return RunFolder(self.folder / f"{training.arm}-{training.seed}")

    def train(self, training: Training) -> None:
        last = training.checkpoints(self.scale)[-1]
        with variants.stage_draws(training.arm):
            dvdp.train(
                self.source,
                self._run_folder(training).path,
                resume=True,
                steps=last,
                checkpoint_every=self.scale.unit,
                keep_checkpoints=1 if training.arm in ABLATIONS else last,
                **self._options(training),
            )

    def _load(self, trial: Trial) -> tuple[dvdp.Run, dict[str, Any]]:
        """The trial's model, and the options to sample it with."""
        path = self._run_folder(trial.training).checkpoints / f"step-{trial.step:08d}.safetensors"
        options = {"batch_size": SAMPLING_BATCH, "precision": self.precision}
        run = dvdp.load_run(path, model=self._options(trial.training)["model"])
        return run, options | trial.sampler._asdict()

    def score(self, trial: Trial) -> dict[str, float]:
        run, options = self._load(trial)
        scores = self._judge(trial.side).score_run(run, self.scale.samples, **options)
        return {name: float(f"{scores[name]:.5g}") for name in SCORES}

    def describe(self) -> dict[str, Any]:
        """The images, the protocol, and the score of real images under it."""
        others = self._real[1]
        facts = {"images": len(self.images), "shape": self.images.shape}
        facts |= {"fingerprint": self.images.fingerprint, "arithmetic": self.precision}
        facts |= {"advice": self.advice}
        return facts | {
            "real": self._judge(self.scale.feature_side).score(others.rgb(), len(others))
        }

    def pictures(self, trial: Trial | None, count: int) -> np.ndarray:
        """Samples, or without a trial real images, as (N, H, W, C) bytes."""
        if trial is None:
            return (
                next(Selection.of(self.images, count).batches(count))[0].permute(0, 2, 3, 1).numpy()
            )
        run, options = self._load(trial)
        return to_bytes(run.sample(count, **options))

    def seconds_per_step(self, training: Training) -> float:
        """The median pace of `dvdp.train`, loading included, over whole rounds of the stages."""
        steps = self.scale.timed_steps
        with TemporaryDirectory(dir=self.folder) as scratch:
            options = self._options(training) | {"steps": steps, "log_every": steps // 10}
            run = dvdp.train(self.source, scratch, **options)
            rows = map(json.loads, RunFolder(scratch).metrics.read_text().splitlines())
        return run.config.batch_size / statistics.median(row["images_per_second"] for row in rows)

    def seconds_per_image(self, trial: Trial) -> float:
        (run, options), rounds = self._load(trial), []
        run.sample(SAMPLING_BATCH, **options | {"steps": 2 * run.process.stages})
        for _ in range(_TIMED_ROUNDS):
            start = time.perf_counter()
            run.sample(SAMPLING_BATCH, **options).cpu()
            rounds.append(time.perf_counter() - start)
        return statistics.median(rounds) / SAMPLING_BATCH
