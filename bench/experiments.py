"""Runs the paper's experiments at a small scale, on any images. Start it again to resume.

    python bench/experiments.py photos/ digits.npy --out runs/experiments

The folder gets the runs, results.json, and report.md with its pictures.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from common.machine import describe_machine
from dvdp.data.image_output import save_picture, to_grid
from experiments_report import write_folder
from training import plan
from training.jobs import Lab
from training.plan import CONTENDERS, SCALES, Scale, Training, Trial
from training.results import Results

PICTURES = 24  # in each row of a grid
_labs: dict[str, Lab] = {}  # of a worker


def _start_worker(labs: dict[str, Lab]) -> None:
    torch.set_num_threads(1)
    _labs.update(labs)


def _work(labs: dict[str, Lab] | None, job: Training | Trial) -> tuple[Any, Any]:
    lab = (labs or _labs)[job.data if isinstance(job, Training) else job.training.data]
    with (lab.folder / "log.txt").open("a") as log, redirect_stderr(log):
        return job, lab.train(job) if isinstance(job, Training) else lab.score(job)


class Experiments:
    def __init__(self, sources: list[Path], out: Path, scale: Scale) -> None:
        self.out, self.scale, self.path = out, scale, out / "results.json"
        self.labs = {path.stem: Lab(scale, path, out / path.stem) for path in sources}
        if len(self.labs) < len(sources):
            raise ValueError("two of the data sets have one name")
        self.results = Results.read(self.path) if self.path.exists() else Results(scale)
        if not self.results.has_scale(scale):
            raise ValueError(f"{out} holds experiments at another scale")
        self._saved = time.monotonic()

    def _save(self) -> None:
        before, self._saved = self._saved, time.monotonic()
        self.results.minutes += (self._saved - before) / 60
        self.results.write(self.path)

    def _describe_data(self) -> None:
        for name, lab in self.labs.items():
            if name not in self.results.data:
                self.results.data[name] = lab.describe() | {"step_seconds": {}}
            elif self.results.data[name]["fingerprint"] != lab.images.fingerprint:
                raise ValueError(f"{self.out} holds experiments on other images named {name}")
        self._save()

    def _score(self, each: Callable[[list[Any]], Iterator[Any]]) -> None:
        scale, scores = self.scale, self.results.scores

        def run(title: str, jobs_of: Callable[[str], Iterable[Any]]) -> None:
            jobs = [job for name in self.labs for job in jobs_of(name) if job not in scores]
            jobs = list(dict.fromkeys(jobs))
            for job, result in tqdm(each(jobs), title, len(jobs)):
                if isinstance(job, Trial):
                    scores[job] = result
                self._save()

        run("training", partial(plan.trainings, scale))
        run("ablations and samplers", partial(plan.first_trials, scale))
        run("curves", partial(plan.later_trials, scale, scores))

    def _time(self) -> None:
        """With every core and nothing beside it, unlike the work that is scored."""
        scale, results = self.scale, self.results
        for name, lab in self.labs.items():
            paces, seed = results.data[name]["step_seconds"], scale.seeds[0]
            if paces:
                continue
            # One data set's arms are timed together or not at all.
            timed = {arm: lab.seconds_per_step(Training(name, arm, seed)) for arm in CONTENDERS}
            for arm in CONTENDERS:
                for trial in plan.sampling_curve(scale, results.scores, Training(name, arm, seed)):
                    results.scores[trial]["seconds"] = lab.seconds_per_image(trial)
            paces |= timed
            results.machine = describe_machine()
            self._save()

    def _draw(self) -> None:
        for name, lab in self.labs.items():
            firsts = [Training(name, arm, self.scale.seeds[0]) for arm in CONTENDERS]
            trials = [plan.sampling_curve(self.scale, self.results.scores, t)[2] for t in firsts]
            rows = np.concatenate([lab.pictures(trial, PICTURES) for trial in (None, *trials)])
            save_picture(to_grid(rows, PICTURES), self.out / f"experiments-{name}.png")

    def run(self, workers: int) -> None:
        self._describe_data()
        if workers == 1:
            self._score(partial(map, partial(_work, self.labs)))
        else:
            unopened = {name: Lab(self.scale, v.source, v.folder) for name, v in self.labs.items()}
            # glibc would return each step's activations to the system, and fault them in again.
            os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30))
            context = multiprocessing.get_context("spawn")
            with context.Pool(workers, _start_worker, [unopened]) as pool:
                self._score(partial(pool.imap_unordered, partial(_work, None)))
        self._time()
        self._draw()
        write_folder(self.results, self.out)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="+", help="folders, or .zip, .npy or .npz files")
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--scale", choices=SCALES, default="gpu" if on_gpu else "cpu")
    parser.add_argument(
        "--workers",
        type=int,
        default=1 if on_gpu else min(len(os.sched_getaffinity(0)), 16),
        help="processes that train and score",
    )
    options = parser.parse_args()
    try:
        Experiments(options.data, options.out, SCALES[options.scale]).run(options.workers)
    except (ValueError, OSError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print(f"wrote {options.out / 'report.md'}")


if __name__ == "__main__":
    main()
