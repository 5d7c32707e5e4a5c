"""Times sampling and training against diffusers, and writes the results as JSON.

    python bench/end_to_end.py --out end_to_end.json

On a GPU all rows compile at once, from empty caches, and take turns to be timed while the others
are paused. On a CPU they run one after another. Rows that an existing file has and this run
does not are kept. The exit status is 1 if a row failed, and 3 if the limit left some for
`--resume`.
"""

import argparse
import fnmatch
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from importlib.metadata import version
from multiprocessing.queues import SimpleQueue
from pathlib import Path

# Lets the jobs fork: asking for a GPU must not start CUDA in this process.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")

import torch

import dvdp_kernels as dk
from common.machine import GPU_SIZES, describe_machine, has_bfloat16
from end_to_end_report import SIDES, is_finished
from unet import jobs
from unet.turns import Turns, family, send

SIZES = {
    "cuda": GPU_SIZES,
    "cpu": [("cifar32", 32, 32), ("celeba64", 64, 8), ("ffhq256", 256, 2)],
}
# What the jobs hold on a GPU while they compile, before they ask for memory.
RESIDENT_GIGABYTES = 22
OUT_OF_TIME = "out of time"


def cases(device: torch.device, patterns: list[str]) -> list[jobs.Case]:
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
    every = [
        jobs.Case(task, preset, side, batch, device, dtype)
        for task in ("train", "sample")
        for preset, side, most in SIZES[device.type]
        for batch in (1, most)
    ]
    return [case for case in every if any(fnmatch.fnmatch(case.name, p) for p in patterns)]


def work(side: str, case: jobs.Case, folder: str, results: SimpleQueue) -> None:
    try:
        gigabytes = 1
        if case.device.type == "cuda":
            for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
                os.environ[name] = tempfile.mkdtemp(dir=folder)
            torch.set_num_threads(1)
            card = torch.cuda.get_device_properties(0)
            gigabytes = max(1, card.total_memory // 2**30 - RESIDENT_GIGABYTES)
        result = getattr(jobs, side)(case, Turns(folder, gigabytes, os.getppid()))
        software = {"backend": dk.backend_for(case.device), "diffusers": version("diffusers")}
        results.put((case, side, result, describe_machine() | software))
    except Exception:
        results.put((case, side, {"error": traceback.format_exc(-6)}, {}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--device", choices=SIZES, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--rows", nargs="+", default=["*"], help="patterns such as 'train-32-*'")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--resume", action="store_true", help="skip the rows that --out has whole")
    parser.add_argument(
        "--limit", type=float, help="seconds after which unfinished rows are left out"
    )
    options = parser.parse_args()
    # The imports above have used part of the limit.
    deadline = time.monotonic() - time.process_time() + (options.limit or float("inf"))
    report = {"format": 1, "machine": {}, "rows": {}}
    if options.out.exists():
        report = json.loads(options.out.read_text())
    chosen = cases(torch.device(options.device), options.rows)
    if not chosen:
        parser.error(f"no row matches {options.rows}")
    if options.resume:
        chosen = [case for case in chosen if not is_finished(report["rows"].get(case.name, {}))]
    waiting = [(side, case) for case in chosen for side in options.sides]
    at_once = len(waiting) if options.device == "cuda" else 1
    context, running, errors = multiprocessing.get_context("fork"), {}, set()
    results = context.SimpleQueue()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        while waiting or running:
            while waiting and len(running) < at_once and time.monotonic() < deadline:
                job = waiting.pop(0)
                running[job] = context.Process(target=work, args=(*job, folder, results))
                running[job].start()
            late = time.monotonic() >= deadline
            ended = [job for job, process in running.items() if late or not process.is_alive()]
            if not results.empty():
                case, side, result, machine = results.get()
            elif ended:
                (side, case), machine = ended[0], {}
                result = {"error": OUT_OF_TIME if late else "the process died"}
            elif late:
                errors.add(OUT_OF_TIME)
                break
            else:
                time.sleep(0.1)
                continue
            process = running.pop((side, case))
            if process.exitcode:  # It may have died with the others paused.
                send(family(os.getpid()), signal.SIGCONT)
            if process.is_alive():
                send(family(process.pid), signal.SIGKILL)
            process.join()
            errors.add(result.get("error"))
            report["machine"] |= machine
            row = {"task": case.task, "preset": case.preset, "side": case.side, "batch": case.batch}
            row |= {"calls": case.calls, "dtype": str(case.dtype), side: result}
            report["rows"][case.name] = report["rows"].get(case.name, {}) | row
            options.out.write_text(json.dumps(report, indent=1) + "\n")
            speeds = {
                n: round(v.get("images_per_s", 0), 3) for n, v in result.get("variants", {}).items()
            }
            print(case.name, side, result.get("error", speeds), flush=True)
    if errors - {None, OUT_OF_TIME}:
        return 1
    if OUT_OF_TIME in errors:
        print("the time ran out; run again for the rows that are left (--resume)")
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main())
