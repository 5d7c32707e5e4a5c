"""Rewrites the tables of docs/speed.md from bench/results/end_to_end-NAME.json."""

import json
import operator
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from common.doc_tables import fill, hardware_of, table

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "speed.md"
SIDES = ("ours", "diffusers")
TURNING, PLAIN = "turning points", "none"
TARGETS = {
    "gpu": {("sample", TURNING): 4, ("train", TURNING): 3, "plain": 1.4, "memory": 0.7},
    "cpu": {("sample", TURNING): 2.7, ("train", TURNING): 2.4, "plain": 1.1, "memory": 1},
}


def is_finished(row: dict[str, Any]) -> bool:
    return all("variants" in row.get(side, {}) for side in SIDES)


class Row:
    def __init__(self, stored: dict[str, Any]) -> None:
        self.task, self.side, self.batch = stored["task"], stored["side"], stored["batch"]
        self.stored, self.ours = stored, stored["ours"]["variants"]
        peers = {n: v for n, v in stored["diffusers"]["variants"].items() if "error" not in v}
        self.peer_name = max(peers, key=lambda name: peers[name]["images_per_s"])
        self.peer = peers[self.peer_name]
        self.least_bytes = min(peer["peak_bytes"] for peer in peers.values())

    def speed_up(self, variant: str) -> float:
        return self.ours[variant]["images_per_s"] / self.peer["images_per_s"]

    @property
    def memory_ratio(self) -> float:
        return self.ours[TURNING]["peak_bytes"] / self.least_bytes


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def against_targets(rows: list[Row], targets: dict[Any, float]) -> str:
    def line(
        name: str,
        task: str,
        target: float,
        ratio: Callable[[Row], float],
        meets: Callable[[float, float], bool],
    ) -> tuple[str, ...]:
        cells = []
        for single in (False, True):
            ratios = [ratio(r) for r in rows if r.task == task and (r.batch == 1) == single]
            met = sum(meets(value, target) for value in ratios)
            span = f"{min(ratios):.2f} to {max(ratios):.2f}"
            cells.append(
                f"**{geometric_mean(ratios):.2f}×** ({span}; {met} of {len(ratios)} meet it)"
            )
        return name, f"{target}×", *cells

    lines = []
    for task, name in (("sample", "sampling"), ("train", "training")):
        for variant, words in (
            (TURNING, "turning points (300, 600)"),
            (PLAIN, "no turning points"),
        ):
            target = targets.get((task, variant), targets["plain"])
            speed_up = partial(Row.speed_up, variant=variant)
            lines.append(line(f"{name}, {words}", task, target, speed_up, operator.ge))
    memory = ("peak training memory", "train", targets["memory"])
    lines.append(line(*memory, lambda row: row.memory_ratio, operator.le))
    return table(("geometric mean over sizes", "goal", "full batch", "batch 1"), lines)


def every_row(rows: list[Row]) -> str:
    header = ("", "side", "batch", "diffusers, images/s", "ours, no turning points")
    header += ("ours, (300, 600)", "peak GB: diffusers / ours", "start-up s: diffusers / ours")
    lines = [
        (
            row.task + (f" ×{row.stored['calls']}" if row.task == "sample" else ""),
            row.side,
            row.batch,
            figure(row.peer["images_per_s"]) + " (eager)" * (row.peer_name != "compiled"),
            *[
                f"{figure(row.ours[v]['images_per_s'])} ({row.speed_up(v):.2f}×)"
                for v in (PLAIN, TURNING)
            ],
            f"{row.least_bytes / 1e9:.2f} / {row.ours[TURNING]['peak_bytes'] / 1e9:.2f}",
            f"{row.peer['start_s']:.1f} / {row.ours[TURNING]['start_s']:.1f}",
        )
        for row in rows
    ]
    return table(header, lines)


def arithmetic(rows: list[Row]) -> str:
    counts = {(r.side, r.stored["preset"]): r.stored["ours"]["gigaflops"] for r in rows}
    lines = [
        (f"`{preset}`", figure(count["peer"]), *map(figure, count["ours"]))
        for (_, preset), count in sorted(counts.items())
    ]
    return table(
        ("GFLOP per call and image", "diffusers", "ours, stage 0", "stage 1", "stage 2"), lines
    )


def section(path: Path) -> tuple[str, str, list[Row]]:
    """The hardware of a result file, its tables, and its finished rows."""
    report = json.loads(path.read_text())
    machine, stored = report["machine"], report["rows"]
    missing = [name for name, row in stored.items() if not is_finished(row)]
    rows = [Row(row) for name, row in stored.items() if name not in missing]
    rows.sort(key=lambda row: (row.task, row.side, row.batch))
    parts = [
        f"torch {machine['torch']}, diffusers {machine['diffusers']}, "
        f"{rows[0].stored['dtype'].removeprefix('torch.')}. "
        f"[Raw results](../bench/results/{path.name}).",
        against_targets(rows, TARGETS["gpu" if machine["gpu"] else "cpu"]),
        every_row(rows),
    ]
    if missing:
        parts.append(f"Rows that did not finish: {', '.join(f'`{n}`' for n in sorted(missing))}.")
    hardware = hardware_of(machine)
    return hardware, "\n\n".join(parts), rows


def write(page: Path) -> None:
    everything = []
    for path in sorted((ROOT / "bench" / "results").glob("end_to_end-*.json")):
        hardware, tables, rows = section(path)
        fill(page, path.stem, hardware, tables)
        everything += rows
    fill(page, "arithmetic", "Arithmetic", arithmetic(everything))


if __name__ == "__main__":
    write(PAGE)
