"""Rewrites the tables and curves of docs/experiments.md from bench/results/experiments.json."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, product
from math import inf
from pathlib import Path
from statistics import fmean

from common.doc_tables import fill, setup_of, table
from dvdp.diffusion.solvers import GRID_POWERS, SAMPLERS
from training import plan
from training.plan import BASELINE, CONTENDERS, Sampler, Training, Trial
from training.results import Results

ROOT = Path(__file__).parent.parent
PAGE, RESULTS = ROOT / "docs" / "experiments.md", ROOT / "bench" / "results" / "experiments.json"

NAMES = {
    "ddpm": "DDPM",
    "dvdp": "DVDP (300, 600)",
    "dvdp-tuned": "DVDP (150, 350), linear",
    "early": "turning points (150, 350)",
    "dvdp-eps": "ε",
    "earliest": "turning points (100, 200)",
    "one-more": "the same, plus one 100 timesteps later",
    "linear": "linear",
    "cosine": "cosine",
    "sdm": "SDM",
    "sdm-star": "SDM\\*",
    "stage-shares": "stages sampled in the ratio 2 : 2 : 1",
    "loss-weights": "loss weighted as for ε-prediction",
    "told-stage": "network conditioned on the stage",
}
OTHERS = [arm for arm in CONTENDERS if arm != BASELINE]

Point = tuple[float, list[float]]  # seconds, and each seed's distance


def spread(values: Sequence[float]) -> str:
    middle = f"{fmean(values):.0f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):.0f} to {max(values):.0f})"


def time_to_reach(curve: Sequence[tuple[float, float]], goal: float) -> float | None:
    """When a curve of (time, distance) first falls to `goal`; its start, if it begins below."""
    if curve[0][1] <= goal:
        return curve[0][0]
    for (start, above), (end, below) in pairwise(curve):
        if below <= goal:
            return start * (end / start) ** ((above - goal) / (above - below))
    return None


def share(curve: Sequence[tuple[float, float]], goal: float, seconds: float) -> str:
    reached = time_to_reach(curve, goal)
    if reached is None:
        return "not reached"
    return f"{reached / seconds:.0%}{' or less' * (curve[0][1] <= goal)}"


def means(points: Iterable[Point]) -> list[tuple[float, float]]:
    return sorted((seconds, fmean(values)) for seconds, values in points)


class Report:
    def __init__(self, results: Results) -> None:
        self.results, self.scale, self.scores = results, results.scale, results.scores
        self.data = list(results.data)

    def _curves(self, curve: Callable[..., list[Trial]], data: str, arm: str) -> list[list[Trial]]:
        """For each point of the curve, every seed's trial."""
        seeds = [curve(self.scale, self.scores, Training(data, arm, s)) for s in self.scale.seeds]
        return [list(trials) for trials in zip(*seeds, strict=True)]

    def _values(self, trials: Iterable[Trial], score: str = "frechet") -> list[float]:
        return [self.scores[trial][score] for trial in trials]

    def training_points(self, data: str, arm: str) -> list[Point]:
        pace = self.results.data[data]["step_seconds"][arm]
        curves = self._curves(plan.training_curve, data, arm)
        return [(trials[0].step * pace, self._values(trials)) for trials in curves]

    def sampling_points(self, data: str, arm: str) -> list[Point]:
        curves = self._curves(plan.sampling_curve, data, arm)
        return [(self.scores[trials[0]]["seconds"], self._values(trials)) for trials in curves]

    def protocol(self) -> str:
        machine, rows = self.results.machine, []
        for data, facts in self.results.data.items():
            real = facts["real"]
            counts = (f"{count:,}" for count in (facts["images"], real["reference"]))
            scores = f"{real['frechet']:.0f}", f"{real['kid']:.2f} ± {real['kid_error']:.2f}"
            rows.append((data, "×".join(map(str, facts["shape"])), *counts, *scores))
        header = ("data", "shape", "images", "reference images")
        header += ("distance of real images", "KID of real images")
        return (
            f"{setup_of(machine)}, {facts['arithmetic']}. Each score uses "
            f"{self.scale.samples:,} samples. Features: {real['features']}; {real['resize']}.\n\n"
        ) + table(header, rows)

    def training(self) -> str:
        rows = []
        for data, arm in product(self.data, CONTENDERS):
            seconds, goal = means(self.training_points(data, BASELINE))[-1]
            points, curves = (
                self.training_points(data, arm),
                self._curves(plan.training_curve, data, arm),
            )
            level = next(trials for trials in curves if trials[0].step == self.scale.steps)
            seeds = [[(time, v[i]) for time, v in points] for i in range(len(self.scale.seeds))]
            seeds.sort(key=lambda curve: time_to_reach(curve, goal) or inf)
            reach = [
                "" if arm == BASELINE else share(curve, goal, seconds)
                for curve in (means(points), seeds[0], seeds[-1])
            ]
            end = f"{spread(points[-1][1])} after {points[-1][0]:.0f} s"
            pace = f"{1000 * self.results.data[data]['step_seconds'][arm]:.1f}"
            rows.append((data, NAMES[arm], pace, spread(self._values(level)), end, *reach))
        header = (
            "data",
            "",
            "ms per step",
            f"distance after {self.scale.steps:,} steps",
            "final distance",
        )
        return table((*header, "time to match DDPM", "fastest seed", "slowest seed"), rows)

    def sampling(self) -> str:
        rows = []
        for data, arm in product(self.data, CONTENDERS):
            points = self.sampling_points(data, arm)
            samplers = [t[0].sampler for t in self._curves(plan.sampling_curve, data, arm)]
            cells = [
                f"{spread(values)}<br>{1000 * seconds:.3g} ms, `{sampler.sampler}` {sampler.grid}"
                for (seconds, values), sampler in zip(points, samplers, strict=True)
            ]
            rows.append((data, NAMES[arm], *cells))
        return table(("data", "", *(f"{n} steps" for n in self.scale.step_counts)), rows)

    def sampling_shares(self) -> str:
        rows = []
        for data, arm in product(self.data, OTHERS):
            curve = means(self.sampling_points(data, arm))
            goals = [(time, fmean(v)) for time, v in self.sampling_points(data, BASELINE)]
            rows.append((data, NAMES[arm], *(share(curve, goal, time) for time, goal in goals)))
        counts = (f"time to match DDPM's {n} steps" for n in self.scale.step_counts)
        return table(("data", "", *counts), rows)

    def other_scores(self) -> str:
        rows = []
        for data, arm in product(self.data, CONTENDERS):
            trials = self._curves(plan.training_curve, data, arm)[-1]
            kid, error, precision, recall = (
                fmean(self._values(trials, name))
                for name in ("kid", "kid_error", "precision", "recall")
            )
            full = self.scores[plan.full_side_trial(self.scale, self.scores, data, arm)]["frechet"]
            scores = f"{kid:.1f} ± {error:.1f}", f"{precision:.2f}", f"{recall:.2f}"
            rows.append(
                (data, NAMES[arm], *scores, f"{self._values(trials)[0]:.0f}", f"{full:.0f}")
            )
        header = ("data", "", "KID", "precision", "recall", "first seed's distance")
        return table((*header, f"the same at {plan.FULL_SIDE}×{plan.FULL_SIDE}"), rows)

    def ablations(self, arms: Sequence[str], **names: str) -> str:
        columns = list(product(self.data, plan.ablation_samplers(self.scale)))

        def cell(arm: str, data: str, sampler: Sampler) -> str:
            trials = plan.ablation_trials(self.scale, data)
            return spread(
                self._values(t for t in trials if (t.training.arm, t.sampler) == (arm, sampler))
            )

        rows = [((NAMES | names)[arm], *(cell(arm, *c) for c in columns)) for arm in arms]
        return table(("", *(f"{data}, `{s.sampler}` {s.steps}" for data, s in columns)), rows)

    def samplers(self, arm: str) -> str:
        """The best of each column is bold."""
        found = {
            (data, trial.sampler): self.scores[trial]["frechet"]
            for data in self.data
            for trial in plan.sweep(self.scale, data, arm)
        }
        columns = list(dict.fromkeys((data, sampler.steps) for data, sampler in found))

        def cell(name: str, grid: str, data: str, steps: int) -> str:
            value = found[data, Sampler(name, steps, grid)]
            least = min(v for (d, s), v in found.items() if (d, s.steps) == (data, steps))
            return f"**{value:.0f}**" if value == least else f"{value:.0f}"

        rows = [
            (f"`{name}`", grid, *(cell(name, grid, *column) for column in columns))
            for name, grid in product(SAMPLERS, GRID_POWERS)
            if any(sampler.sampler == name for _, sampler in found)
        ]
        first = self.scale.step_counts[0]
        steps = (f"{data}, {n} steps" if n == first else str(n) for data, n in columns)
        return table((NAMES[arm], "grid", *steps), rows)

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import LogLocator

        figure = Figure(figsize=(9, 3.2 * len(self.data)), dpi=100, layout="constrained")
        kinds = (
            (self.training_points, 1, "training time, s", "linear"),
            (self.sampling_points, 1000, "sampling time, ms for an image", "log"),
        )
        axes = figure.subplots(len(self.data), 2, squeeze=False).flat
        for axis, (data, (points_of, unit, label, scale)) in zip(
            axes, product(self.data, kinds), strict=True
        ):
            for arm in CONTENDERS:
                seconds, values = zip(*points_of(data, arm), strict=True)
                times = [unit * time for time in seconds]
                axis.plot(times, [*map(fmean, values)], "o-", markersize=4, label=NAMES[arm])
                axis.fill_between(times, [*map(min, values)], [*map(max, values)], alpha=0.2)
            axis.set(xlabel=label, ylabel="Fréchet distance", xscale=scale)
            axis.xaxis.set_major_formatter("{x:g}")
            axis.xaxis.set_minor_formatter("")
            if scale == "log":
                axis.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_title(data, parse_math=False)
            axis.grid(alpha=0.3)
        figure.axes[0].legend()
        figure.savefig(path)


def write_tables(results: Results, page: Path) -> None:
    report = Report(results)
    variants = ["dvdp", "stage-shares", "loss-weights", "told-stage", "early", "earliest"]
    variants += ["planned", "one-more", "dvdp-tuned", "ddpm"]
    advice = " and ".join(str(tuple(facts["advice"])) for facts in results.data.values())
    sections = {
        "protocol": report.protocol(),
        "training": report.training(),
        "sampling": report.sampling(),
        "matching": report.sampling_shares(),
        "scores": report.other_scores(),
        "attenuation": report.ablations(
            ["dvdp", "linear", "cosine", "sdm", "sdm-star"], dvdp="exp"
        ),
        "samplers": "\n\n".join(map(report.samplers, [*OTHERS, BASELINE])),
        "prediction": report.ablations(["dvdp", "dvdp-eps"], dvdp="v"),
        "ablations": report.ablations(variants, planned=f"`dvdp plan`: {advice}"),
    }
    for marker, body in sections.items():
        fill(page, marker, marker.capitalize(), body)


def write_folder(results: Results, folder: Path) -> None:
    """A page of its own, beside the sample grids."""
    Report(results).plot(folder / "experiments.png")
    rows = ", ".join(NAMES[arm] for arm in CONTENDERS)
    grids = "".join(f"![](<experiments-{data}.png>)\n\n" for data in results.data)
    page = folder / "report.md"
    page.write_text(f"# Experiments\n\n![](experiments.png)\n\nReal images, {rows}:\n\n{grids}")
    write_tables(results, page)


if __name__ == "__main__":
    stored = Results.read(RESULTS)
    write_tables(stored, PAGE)
    Report(stored).plot(PAGE.parent / "images" / "experiments.png")
