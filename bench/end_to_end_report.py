"""Rewrites the tables of docs/speed.md from bench/results/end_to_end-NAME.json."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from common.doc_tables import fill, hardware_of, setup_of, table

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "speed.md"
SIDES = ("ours", "diffusers")
TURNING, PLAIN, PRESET = "turning points", "none", "preset"
PROCESSES = {
    PRESET: "the preset's turning points",
    TURNING: "turning points (300, 600)",
    PLAIN: "no turning points",
}
TASKS = {"sample": "sampling", "train": "training"}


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

    def memory_ratio(self) -> float:
        return self.ours[TURNING]["peak_bytes"] / self.least_bytes


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def measured(rows: list[Row]) -> list[str]:
    """The variants of ours that every row has."""
    return [name for name in reversed(PROCESSES) if all(name in row.ours for row in rows)]


def summary(rows: list[Row]) -> str:
    def cell(task: str, ratio: Callable[[Row], float], single: bool) -> str:
        ratios = [ratio(r) for r in rows if r.task == task and (r.batch == 1) == single]
        if not ratios:
            return "not measured"
        return f"{geometric_mean(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"

    measures: list[tuple[str, str, Callable[[Row], float]]] = [
        (f"{name} speed, {words}", task, partial(Row.speed_up, variant=variant))
        for task, name in TASKS.items()
        for variant, words in PROCESSES.items()
        if variant in measured(rows)
    ]
    measures += [(f"peak {name} memory", task, Row.memory_ratio) for task, name in TASKS.items()]
    lines = [
        (name, cell(task, ratio, False), cell(task, ratio, True)) for name, task, ratio in measures
    ]
    return table(("relative to diffusers", "full batch", "batch 1"), lines)


def every_row(rows: list[Row]) -> str:
    header = ("task", "image size", "batch", "diffusers, images/s")
    header += tuple(f"ours, {PROCESSES[variant]}" for variant in measured(rows))
    header += ("peak GB: diffusers / ours", "startup s: diffusers / ours")
    lines = [
        (
            TASKS[row.task] + (f", {row.stored['calls']} steps" if row.task == "sample" else ""),
            row.side,
            row.batch,
            figure(row.peer["images_per_s"]) + " (eager)" * (row.peer_name != "compiled"),
            *[
                f"{figure(row.ours[v]['images_per_s'])} ({row.speed_up(v):.2f}×)"
                for v in measured(rows)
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
        ("GFLOP per image and forward pass", "diffusers", "ours, stage 0", "stage 1", "stage 2"),
        lines,
    )


def section(path: Path) -> tuple[str, str, list[Row]]:
    """The hardware of a result file, its tables, and its finished rows."""
    report = json.loads(path.read_text())
    machine, stored = report["machine"], report["rows"]
    missing = [name for name, row in stored.items() if not is_finished(row)]
    rows = [Row(row) for name, row in stored.items() if name not in missing]
    rows.sort(key=lambda row: (row.task, row.side, row.batch))
    parts = [
        f"{setup_of(machine, 'diffusers')}, "
        f"{rows[0].stored['dtype'].removeprefix('torch.')}. "
        f"[Raw results](../bench/results/{path.name}).",
        summary(rows),
        every_row(rows),
    ]
    if missing:
        parts.append(f"Not measured: {', '.join(f'`{n}`' for n in sorted(missing))}.")
    return hardware_of(machine), "\n\n".join(parts), rows


def write(page: Path) -> None:
    everything = []
    for path in sorted((ROOT / "bench" / "results").glob("end_to_end-*.json")):
        hardware, tables, rows = section(path)
        fill(page, path.stem, hardware, tables)
        everything += rows
    fill(page, "arithmetic", "Arithmetic", arithmetic(everything))


if __name__ == "__main__":
    write(PAGE)
