"""Builds, tests and benchmarks on a GPU machine, offline, and writes the results as JSON.

Each part ends within eight minutes on 16 cores. `check` runs `dvdp doctor` and the GPU tests. `ops`
runs compute-sanitizer and the op benchmark. `end-to-end` times sampling and training against
diffusers, and when run again takes the rows that it had no time for. The default is the first two.
"""

import argparse
import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common.machine import describe_machine
from ops_report import condense

ROOT = Path(__file__).parent.parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
BUILD = [
    sys.executable,
    "-m",
    "pip",
    "install",
    "--no-build-isolation",
    "--no-deps",
    "--no-index",
    "-e",
    ".",
]
ONE_CORE = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
# Each tensor gets an allocation of its own, so that any access outside it is seen.
SANITIZE = [
    "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
    "compute-sanitizer", "--error-exitcode=1", "--kernel-name=kns=band_sum",
    *PYTEST, "tests/ops/band/test_ops.py", "-m", "gpu and not large",
    "-k", "not triton or any_shape",
]  # fmt: skip


class Steps:
    """Runs commands against one deadline, and keeps their logs and outcomes."""

    def __init__(self, out: Path, seconds: float) -> None:
        self.out, self.deadline = out, time.monotonic() + seconds
        self.outcomes: dict[str, dict[str, Any]] = {}

    def run(self, name: str, command: list[Any], share: float = 1, **environment: str) -> bool:
        """`share` is how much of the time left it may take."""
        start = time.monotonic()
        result = subprocess.run(
            ["timeout", str(max(share * (self.deadline - start), 1)), *map(str, command)],
            cwd=ROOT,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        with open(self.out / "gpu.log", "a") as log:
            log.write(f"\n==== {name} ====\n{result.stdout}")
        self.outcomes[name] = outcome = {
            "passed": result.returncode == 0,
            "seconds": round(time.monotonic() - start),
            "summary": result.stdout.strip().splitlines()[-2 if name == "sanitizer" else -1 :],
        }
        print(name, outcome, flush=True)
        return result.returncode == 0


def run_check(steps: Steps) -> None:
    workers = max((os.cpu_count() or 1) - 2, 1)
    tests = [*PYTEST, "tests", "-m", "gpu and not network", "-n", workers, "--dist", "worksteal"]
    with ThreadPoolExecutor() as pool:
        pool.submit(steps.run, "doctor", [sys.executable, "-m", "dvdp", "doctor"], **ONE_CORE)
        steps.run("tests", tests, **ONE_CORE)


def run_ops(steps: Steps, scratch: Path) -> None:
    """The sanitizer and compilers share the cores; then the benchmark's shards take turns."""
    cores, turns = os.cpu_count() or 1, scratch / "turns"
    shards = max(cores * 3 // 4, 1)
    with ThreadPoolExecutor(shards) as pool, open(turns, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        for shard in range(shards):
            options = [f"--shard={shard}/{shards}", f"--turns={turns}", "--benchmark-quiet"]
            command = [
                *PYTEST,
                "bench/bench_ops.py",
                *options,
                f"--benchmark-json={scratch}/{shard}.json",
            ]
            pool.submit(steps.run, f"benchmark {shard}", command, 1, **ONE_CORE)
        if shutil.which("compute-sanitizer"):
            steps.run("sanitizer", SANITIZE, 0.5, **ONE_CORE)
        else:
            print("compute-sanitizer is not on the PATH, so it does not run")
        fcntl.flock(lock, fcntl.LOCK_UN)
    if raw_files := [path for path in scratch.glob("*.json") if path.stat().st_size]:
        (steps.out / "ops.json").write_text(condense(raw_files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["check", "ops", "end-to-end"], nargs="?")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--limit", type=float, default=470, help="seconds, after which it stops")
    options = parser.parse_args()
    machine = describe_machine()
    if machine["gpu"] is None:
        parser.error("torch finds no GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    steps = Steps(options.out.resolve(), options.limit)
    if steps.run("build", BUILD):
        if options.part in (None, "check"):
            run_check(steps)
        if options.part in (None, "ops"):
            with tempfile.TemporaryDirectory() as scratch:
                run_ops(steps, Path(scratch))
        if options.part == "end-to-end":
            limit = int(steps.deadline - time.monotonic()) - 15
            script = [
                "bench/end_to_end.py",
                "--out",
                steps.out / "end_to_end.json",
                "--limit",
                limit,
                "--resume",
            ]
            steps.run("end to end", [sys.executable, *script])
    report = {"machine": machine, "steps": steps.outcomes}
    (steps.out / f"{options.part or 'ops'}-checks.json").write_text(
        json.dumps(report, indent=1) + "\n"
    )
    sys.exit(not all(outcome["passed"] for outcome in steps.outcomes.values()))


if __name__ == "__main__":
    main()
