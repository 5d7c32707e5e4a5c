"""Other methods' jumps in resolution: `upsample` beside plain torch, eager and compiled."""

import functools
import math
from pathlib import Path
from runpy import run_path
from typing import Any

import pytest
import torch

from bench_ops import DEVICE, ON_GPU, clock, seconds
from ops.baselines import WAYS

JUMPS = run_path(str(Path(__file__).parents[1] / "python/examples/jumps.py"))

# The input's shape, the jump's arguments, and the gain and deviation that those come to.
METHODS = {
    "subspace": ((256, 3, 16, 16), (0.5, 1.0, 0.075), (1.0, math.hypot(0.5, 0.075))),
    "pyramidal_flow": ((1, 16, 48, 80), (0.5,), (1.5, 0.5)),
    "pixelflow": ((16, 3, 128, 128), (0.75,), (1.6, 0.4)),
}


@pytest.mark.benchmark(timer=clock, max_time=0.3)
@pytest.mark.parametrize("contender", ["dvdp", "eager", "compile"])
@pytest.mark.parametrize("method", METHODS)
def test_jump(benchmark: Any, method: str, contender: str) -> None:
    shape, arguments, gains = METHODS[method]
    x = torch.randn(shape, device=DEVICE)
    ours = functools.partial(JUMPS[f"{method}_jump"], x, *arguments)
    ways: list[Any] = [way.upsample for way in WAYS]
    if contender == "compile":
        torch.compiler.reset()
        options = {"fallback_random": not ON_GPU}  # on a CPU, faster than Inductor's generator
        ways = [
            torch.compile(way.upsample, dynamic=False, fullgraph=True, options=options)
            for way in WAYS
            if not way.in_place
        ]
    runs = [ours] if contender == "dvdp" else [functools.partial(way, x, *gains) for way in ways]
    for run in runs:
        assert abs(run().std() / ours().std() - 1) < 0.01
    benchmark.group = f"{method} {shape}"
    benchmark(min(runs, key=lambda run: min(seconds(run, 5) for _ in range(3))))
