"""Turns the op benchmark's JSON into the tables and plots of docs/benchmarks.md.

With a name and pytest-benchmark's JSON files, it first stores them as bench/results/ops-NAME.json.
"""

import argparse
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from common.doc_tables import fill, hardware_of, setup_of, table
from ops.cases import CASES, OPS, SHAPES, Case

ROOT = Path(__file__).parent.parent
RESULTS, DOCS = ROOT / "bench" / "results", ROOT / "docs"
LARGEST = SHAPES[-1]


def condense(raw_files: Iterable[Path]) -> str:
    """Each contender's median in microseconds and peak bytes, one case to a line."""
    cases: dict[str, dict[str, Any]] = {}
    for path in raw_files:
        raw = json.loads(path.read_text())
        for entry in raw["benchmarks"]:
            info = entry["extra_info"]
            if "result_bytes" in info:  # other benchmarks may share the file
                row = cases.setdefault(
                    entry["group"], {"bytes": info["bytes"], "us": {}, "peak": {}}
                )
                micros = entry["stats"]["median"] * 1e6 / info["calls"]
                row["us"][info["contender"]] = round(micros, 2)
                if "peak_bytes" in info:
                    row["peak"][info["contender"]] = info["peak_bytes"]
                row["result_bytes"] = info["result_bytes"]
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(cases[name])}" for name in sorted(cases))
    return f'{{"machine": {json.dumps(raw["machine_info"])}, "cases": {{\n{lines}\n}}}}\n'


class Row:
    """One case's measurements, called from Python (mode "") or replayed (mode " graph")."""

    def __init__(self, case: Case, measured: dict[str, Any], mode: str) -> None:
        self.case, self.measured, self.mode = case, measured, mode

    def time(self, contender: str = "dvdp") -> float:
        return float(self.measured["us"][contender + self.mode])

    def speedup(self, contender: str = "dvdp") -> float:
        return min(self.time("eager"), self.time("compile")) / self.time(contender)

    def of_copy(self) -> float:
        return self.time("copy") / self.time()


def span(values: Iterable[float], form: str = "{:.1f}") -> str:
    ordered = sorted(values)
    low, middle, high = (
        form.format(v) for v in (ordered[0], statistics.median(ordered), ordered[-1])
    )
    return f"{low} / {middle} / {high}"


def shape_name(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def summary(calls: list[Row], replays: list[Row]) -> str:
    header = ["op", "pass", "speed-up", "% of a copy's speed, largest shape"]
    header += ["speed-up in a CUDA graph", "the same with Triton"] if replays else []
    lines = []
    for op, direction in dict.fromkeys((row.case.op, row.case.direction) for row in calls):
        called, replayed = (
            [
                r
                for r in rows
                if (r.case.op, r.case.direction) == (op, direction) and r.case.shape in SHAPES
            ]
            for rows in (calls, replays)
        )
        largest = (100 * row.of_copy() for row in called if row.case.shape == LARGEST)
        line = [
            f"`{op}`",
            direction,
            span(row.speedup() for row in called),
            span(largest, "{:.0f}"),
        ]
        if replays:
            line += [span(row.speedup(name) for row in replayed) for name in ("dvdp", "triton")]
        lines.append(line)
    return table(header, lines)


def every_row(calls: list[Row], replays: list[Row]) -> str:
    header = [
        "pass",
        "shape",
        "dtype",
        "layout",
        "µs",
        "GB/s",
        "% of copy",
        "eager µs",
        "compile µs",
    ]
    header += ["speed-up", "µs without key", "peak MB", "eager MB", "compile MB"]
    header += ["Triton µs", "graph µs", "graph speed-up"] if replays else []
    sections = []
    for op in OPS:
        lines = []
        for row in (row for row in calls if row.case.op == op):
            case, peak = row.case, row.measured["peak"]
            line = [
                case.direction,
                shape_name(case.shape),
                case.dtype,
                case.layout,
                f"{row.time():.1f}",
            ]
            line += [
                f"{row.measured['bytes'] / row.time() / 1e3:.0f}",
                f"{100 * row.of_copy():.0f}",
            ]
            line += [f"{row.time(name):.1f}" for name in ("eager", "compile")]
            line += [
                f"{row.speedup():.2f}",
                f"{row.time('dvdp without key'):.1f}" if case.draws_noise else "",
            ]
            line += [f"{peak[name] / 1e6:.2f}" for name in ("dvdp", "eager", "compile")]
            if replays:
                replay = Row(case, row.measured, " graph")
                line += [
                    f"{row.time('triton'):.1f}",
                    f"{replay.time():.1f}",
                    f"{replay.speedup():.2f}",
                ]
            lines.append(line)
        sections.append(f"## `{op}`\n\n{table(header, lines)}\n")
    return "\n".join(sections)


def plot(calls: list[Row], title: str, path: Path) -> None:
    figure, panels = plt.subplots(
        2, 4, figsize=(12, 5.5), sharex=True, sharey=True, layout="constrained"
    )
    for panel, op in zip(panels.flat, OPS, strict=True):
        rows = [
            r
            for r in calls
            if (r.case.op, r.case.direction) == (op, "forward") and r.case.shape in SHAPES
        ]
        for dtype, layout in dict.fromkeys((row.case.dtype, row.case.layout) for row in rows):
            speedups = [
                r.speedup() for r in rows if (r.case.dtype, r.case.layout) == (dtype, layout)
            ]
            panel.plot(
                [shape_name(s) for s in SHAPES], speedups, "o-", ms=3, label=f"{dtype}, {layout}"
            )
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(
            title=op,
            yscale="log",
            yticks=[1, 2, 4, 8, 16, 32],
            yticklabels=["1×", "2×", "4×", "8×", "16×", "32×"],
        )
        panel.minorticks_off()
        panel.tick_params("x", labelrotation=90, labelsize=8)
        panel.grid(alpha=0.3)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"Speed-up over the faster of eager PyTorch and torch.compile: {title}")
    figure.savefig(path, dpi=80)


def read(name: str) -> tuple[dict[str, Any], list[Row], list[Row]]:
    """A stored result's machine, its plain calls, and its replays from a CUDA graph."""
    stored = json.loads((RESULTS / f"ops-{name}.json").read_text())
    machine = stored["machine"]
    calls = [Row(case, stored["cases"][str(case)], "") for case in CASES]
    return machine, calls, [Row(r.case, r.measured, " graph") for r in calls if machine["gpu"]]


def write_summary(name: str, page: Path) -> None:
    machine, calls, replays = read(name)
    parts = [
        f"{setup_of(machine, 'triton')}, Python {machine['python']}. "
        f"[Every row](results/ops-{name}.md).",
        f"![Speed-up of each op by shape](images/ops-{name}.png)",
        summary(calls, replays),
    ]
    fill(page, f"ops-{name}", hardware_of(machine), "\n\n".join(parts))


def write_docs(name: str) -> None:
    machine, calls, replays = read(name)
    hardware = machine["gpu"] or f"{hardware_of(machine)} ({machine['cpu_vectors']})"
    plot(calls, hardware, DOCS / "images" / f"ops-{name}.png")
    (DOCS / "results").mkdir(exist_ok=True)
    (DOCS / "results" / f"ops-{name}.md").write_text(
        f"# Every row of the op benchmark: {hardware}\n\n"
        f"Written by `bench/ops_report.py`. [How it is measured](../benchmarks.md).\n\n"
        + every_row(calls, replays)
    )
    write_summary(name, DOCS / "benchmarks.md")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", help="of the hardware, such as cpu or a100")
    parser.add_argument("raw", nargs="*", type=Path, help="files from --benchmark-json")
    options = parser.parse_args()
    if options.raw:
        (RESULTS / f"ops-{options.name}.json").write_text(condense(options.raw))
    stored = [path.stem.removeprefix("ops-") for path in sorted(RESULTS.glob("ops-*.json"))]
    for name in [options.name] if options.name else stored:
        write_docs(name)


if __name__ == "__main__":
    main()
