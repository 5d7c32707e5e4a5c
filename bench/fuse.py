"""`dvdp.fuse` against eager diffusers, torch.compile and OpenVINO, at the same precision.

    python bench/fuse.py --out fuse.json [--rows ddpm-1-fp32 ...] [--docs]

Each contestant has a process of its own, so that its peak memory is its own. They run in turn.
"""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from common.doc_tables import fill, setup_of, table
from common.machine import describe_machine
from fusion.contestants import contestants_for, measure
from fusion.tasks import TASKS

DOCS = Path(__file__).parents[1] / "docs" / "fuse.md"


def run_row(row: str, device: str, cache: str, seconds: float) -> dict[str, Any]:
    task, batch, precision = row.split("-")
    results = {}
    for name in contestants_for(task, precision, device):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            arguments = (name, task, int(batch), precision, device, cache, seconds)
            results[name] = pool.submit(measure, *arguments).result()
    expected = torch.tensor(results["eager"]["output"])
    for name, result in results.items():
        result["error"] = float(
            (torch.tensor(result.pop("output")) - expected).norm() / expected.norm()
        )
        print(row, name, result, flush=True)
    return results


def report(results: dict[str, Any]) -> str:
    lines = []
    for row, found in results["rows"].items():
        (task, batch, precision), ours = row.split("-"), found["fused"]
        peers = {name: result for name, result in found.items() if name != "fused"}
        best = min(peers.values(), key=lambda result: result["seconds"])

        def ratio(prefix: str, peers: dict[str, Any] = peers, ours: Any = ours) -> str:
            times = [r["seconds"] for name, r in peers.items() if name.startswith(prefix)]
            return f"{min(times) / ours['seconds']:.2f}×" if times else ""

        memory = [f"{ours['peak_bytes'] / r['peak_bytes']:.2f}" for r in (best, found["eager"])]
        lines.append(
            [
                *(TASKS[task].title, batch, precision, f"{1e3 * ours['seconds']:,.0f}"),
                *map(ratio, ("eager", "compiled", "openvino")),
                f"**{ratio('')}**",
                " / ".join(memory),
                f"{max(0, ours['first_seconds'] - ours['seconds']):.1f}",
            ]
        )
    header = ["", "batch", "precision", "fused, ms", "eager", "`torch.compile`", "OpenVINO"]
    header += ["the fastest", "peak memory ÷ the fastest's / eager's", "first call's extra s"]
    setup = setup_of(results["machine"], "diffusers", "openvino")
    return f"Speed-up over each peer, on {setup}:\n\n{table(header, lines)}"


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows = [
        f"{name}-{batch}-{precision}"
        for precision in ("fp32", "bf16")
        for name, task in TASKS.items()
        for batch in (1, task.full_batch[device])
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="rows that it has are replaced")
    parser.add_argument("--rows", nargs="*", default=rows, help="as TASK-BATCH-PRECISION")
    parser.add_argument("--seconds", type=float, default=2.0, help="to time each contestant for")
    parser.add_argument("--cache", help="a folder that keeps OpenVINO's converted models")
    parser.add_argument("--docs", action="store_true", help="write the table into the docs")
    options = parser.parse_args()
    results = json.loads(options.out.read_text()) if options.out.exists() else {"rows": {}}
    with tempfile.TemporaryDirectory() as scratch:
        for row in options.rows:
            results["machine"] = describe_machine("diffusers", "openvino")
            results["rows"][row] = run_row(row, device, options.cache or scratch, options.seconds)
            options.out.write_text(json.dumps(results, indent=1) + "\n")
    print(report(results))
    if options.docs:
        fill(
            DOCS,
            f"fuse-{device}",
            f"Speed on a {device.replace('cuda', 'gpu').upper()}",
            report(results),
        )


if __name__ == "__main__":
    main()
