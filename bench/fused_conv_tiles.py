"""Times the fused convolution on the presets' layers in each likely tiling, on an sm_90 GPU.

    DVDP_FUSED_CONV=1 python bench/fused_conv_tiles.py --out tiles.json

It prints the costs for dvdp_kernels/ops/fused_conv/plan.py that fit the times best, and how much
slower than the best tilings the present costs' choices are. With --fit it only reads the file.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import nnls

import dvdp
from common.machine import GPU_SIZES, describe_machine
from dvdp.unet.fast.frozen import freeze
from dvdp.unet.fast.twin import Twin
from dvdp_kernels.ops.fused_conv import Call, Resampling, dispatch, plan
from dvdp_kernels.ops.fused_conv import cuda as hopper

Row = dict[str, Any]


def microseconds(launches: list[Callable[[], object]], flush: torch.Tensor) -> float:
    """Of one launch among several in a graph, which finds none of their matrices in the cache."""
    graph, times = torch.cuda.CUDAGraph(), []
    graph.capture_begin()
    for launch in launches:
        launch()
    graph.capture_end()
    for _ in range(3):
        times.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        flush.zero_()
        times[-1][0].record()
        graph.replay()
        times[-1][1].record()
    torch.cuda.synchronize()
    return round(1e3 * min(start.elapsed_time(end) for start, end in times) / len(launches), 2)


def time_layer(call: Call, out: torch.Tensor, convolve: Any, processors: int, flush: Any) -> Row:
    layer = hopper.Layer.of(call)
    work = layer.products()
    guesses = {
        tiling: plan.microseconds(layer.geometry, work, tiling, processors)
        for tiling in plan.tilings(layer.geometry, len(work), processors)
    }
    least = min(guesses.values())
    calls = [
        call._replace(weight=call.weight.clone()) for _ in range(max(1, min(12, int(300 / least))))
    ]
    row: Row = {"layer": layer, "uses": Counter(), "times": []}
    for tiling, guess in guesses.items():
        if guess <= least * (2 if least < 100 else 1.15):
            launches = [partial(convolve, each, out, True, tiling) for each in calls]
            row["times"].append((tiling, microseconds(launches, flush)))
    if least > 50 and layer.side == 3 and call.resampling is Resampling.NONE:
        bare = partial(F.conv2d, torch.cat(call.inputs, 1), call.weight, padding=1)
        bare()
        row["cudnn alone"] = microseconds([bare] * len(calls), flush)
    return row


@torch.no_grad()
def sweep(processors: int) -> list[Row]:
    rows: dict[hopper.Layer, Row] = {}
    convolve, flush = hopper.convolve, torch.empty(2**27, dtype=torch.uint8, device="cuda")

    def spy(network_call: str, call: Call, out: torch.Tensor, overlap: bool) -> None:
        if (layer := hopper.Layer.of(call)) not in rows:
            spare = None if call.moments is None else call.moments.clone()
            rows[layer] = time_layer(call._replace(moments=spare), out, convolve, processors, flush)
        rows[layer]["uses"][network_call] += 1
        convolve(call, out, False)

    for preset, side, most in GPU_SIZES:
        with torch.device("cuda"):
            unet = dvdp.UNet.from_preset(preset)
        for parameter in unet.parameters():
            if not parameter.any():
                parameter.normal_(std=0.01)
        weights = freeze(unet, torch.bfloat16)
        for batch, size in ((batch, side >> stage) for batch in (1, most) for stage in range(3)):
            with patch.object(hopper, "convolve", partial(spy, f"{preset}-{size}-{batch}")):
                Twin(unet, weights)(
                    torch.randn(batch, 3, size, size, device="cuda"), torch.tensor(5)
                )
    return list(rows.values())


def report(rows: list[Row], processors: int) -> None:
    tables = []
    for row in rows:
        geometry, *others = row["layer"]
        layer = hopper.Layer(plan.Geometry(*geometry), *others)
        work, (tilings, times) = layer.products(), zip(*row["times"], strict=True)
        loads = [plan.loads(layer.geometry, work, plan.Tiling(*t), processors) for t in tilings]
        tables.append((np.array([[*load.values()] for load in loads], float), np.array(times)))

    def excess(costs: Any) -> float:
        chosen, best = Counter(), Counter()
        for row, (loads, times) in zip(rows, tables, strict=True):
            for name, count in row["uses"].items():
                chosen[name] += count * times[np.argmin(loads @ costs)]
                best[name] += count * times.min()
        return geometric_mean(chosen[name] / best[name] for name in best) - 1

    # Only the differences between one layer's tilings matter, and most those near the best.
    centred = []
    for loads, times in tables:
        weights, both = times.min() ** 3 / times**4, np.column_stack([loads, times])
        centred.append((both - np.average(both, 0, weights**2)) * weights[:, None])
    system = np.concatenate(centred)
    fitted = nnls(system[:, :-1], system[:, -1])[0]
    print({name: float(f"{cost:.2g}") for name, cost in zip(plan.COSTS, fitted, strict=True)})
    print(f"slower than the best tilings: {excess(fitted):.1%} with these costs,", end=" ")
    print(f"{excess(np.array([*plan.COSTS.values()])):.1%} with the present ones")
    ratios = [min(t for _, t in r["times"]) / r["cudnn alone"] for r in rows if "cudnn alone" in r]
    print(f"large 3×3 layers take {geometric_mean(ratios):.2f} of cuDNN's bare convolution's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--fit", action="store_true", help="use the times that --out has")
    options = parser.parse_args()
    if not options.fit:
        if reason := dispatch.why_not(torch.device("cuda", 0)):
            parser.error(f"the kernel cannot run: {reason}")
        processors = torch.cuda.get_device_properties(0).multi_processor_count
        with torch.cuda.stream(torch.cuda.Stream()):
            rows = sweep(processors)
        found = {"machine": describe_machine(), "processors": processors, "rows": rows}
        options.out.write_text(json.dumps(found, separators=(",", ":")) + "\n")
    found = json.loads(options.out.read_text())
    report(found["rows"], found["processors"])


if __name__ == "__main__":
    main()
