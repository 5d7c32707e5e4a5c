"""Counts what a GPU would launch, compile, keep and send. It needs Triton, but no GPU.

    python bench/counts.py

The counts of an earlier commit stand beside them. It is counted by this same script.
"""

import argparse
import gc
import io
import json
import operator
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # for the stand-ins of a GPU
os.environ["TRITON_INTERPRET"] = "0"

import torch
import torch.distributed as dist

import dvdp
from common.doc_tables import fill, table
from common.machine import GPU_SIZES
from dvdp.common import cuda_graphs
from dvdp.common.presets import PRESETS
from dvdp.unet.fast.twin import Twin
from unet.dry_gpu import DryGPU, dry_gpu

ROOT = Path(__file__).parent.parent
VERSION_0_4 = "0b77fde"
Counts = Iterator[tuple[str, str]]


def sample(model: Any, preset: str, process: Any = None, batch: int = 1, **options: Any) -> None:
    process, side = process or process_of(preset), PRESETS[preset]["size"]
    with torch.autocast("cpu", torch.bfloat16):
        process.sample(model, (batch, 3, side, side), **{"steps": 5, "seed": 0} | options)


def process_of(preset: str) -> dvdp.Process:
    return dvdp.Process(PRESETS[preset]["turning_points"])


def trainer(preset: str, batch: int) -> Callable[[int], Any]:
    step = dvdp.TrainStep(
        dvdp.UNet.from_preset(preset), process_of(preset), dvdp.StepConfig("bf16")
    )
    images = torch.empty(batch, 3, *[PRESETS[preset]["size"]] * 2, dtype=torch.uint8)
    return lambda stage: step(images, None, stage, 1e-4)


def work_of(gpu: DryGPU, run: Callable[[], Any]) -> tuple[int, ...]:
    """Replays, launches beside them, and launches in all, once the graphs exist."""
    for _ in range(3):
        gpu.launches, gpu.replayed = [], []
        run()
    beside = len(gpu.launches)
    return len(gpu.replayed), beside, beside + sum(map(len, gpu.replayed))


def steps(preset: str) -> Counts:
    """At full size. A sampling step is what one more adds to a trajectory."""
    work: dict[str, Any] = {}
    with dry_gpu() as gpu:
        guided = dvdp.Guided(dvdp.UNet.from_preset(preset, classes=10), 2.0)
        for name, model, given in (
            ("sampling step", dvdp.UNet.from_preset(preset), {}),
            ("guided sampling step", guided, {"labels": torch.empty(1, dtype=torch.int64)}),
        ):
            run = partial(sample, model, preset, dvdp.Process(()), **given)
            fewer, more = (work_of(gpu, partial(run, steps=count)) for count in (5, 6))
            work[name] = map(operator.sub, more, fewer)
        work["training step"] = work_of(gpu, partial(trainer(preset, 1), 0))
    for name, counts in work.items():
        yield f"{name}: replays / launches beside them / in all", " / ".join(map(str, counts))


def network_launches(preset: str, fused: bool) -> int:
    counts, denoise = [], Twin.denoise

    def counted(*arguments: Any) -> Any:
        before = len(gpu.launches)
        output = denoise(*arguments)
        counts.append(len(gpu.launches) - before)
        return output

    with dry_gpu(fused) as gpu, cuda_graphs.switched_off(), patch.object(Twin, "denoise", counted):
        sample(dvdp.UNet.from_preset(preset), preset)
    return counts[-1]


def compilations(preset: str, batch: int) -> str:
    stages = process_of(preset).stages
    with dry_gpu() as gpu, cuda_graphs.switched_off():
        unet = dvdp.UNet.from_preset(preset)
        sample(unet, preset, steps=stages)
        single = len(gpu.compilations)
        sample(unet, preset, batch=batch, steps=stages)
        step = trainer(preset, batch)
        for stage in range(stages):
            step(stage)
    return f"{single} / {len(gpu.compilations)}"


def held_bytes() -> int:
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)]
    return sum(
        {s.data_ptr(): s.nbytes() for s in map(torch.Tensor.untyped_storage, tensors)}.values()
    )


def weight_copies(preset: str) -> Counts:
    for name, layout in (
        ("channels-last", torch.channels_last),
        ("contiguous", torch.contiguous_format),
    ):
        with dry_gpu():
            unet = dvdp.UNet.from_preset(preset).to(torch.bfloat16, memory_format=layout)
            before = held_bytes()
            sample(unet, preset)
            share = (held_bytes() - before) / sum(p.nbytes for p in unet.parameters())
            del unet
        yield f"memory that sampling keeps, beside {name} bf16 weights", f"{share:.0%} of them"


def overlap(preset: str) -> Counts:
    sent: list[tuple[int, int]] = []

    def all_reduce(tensor: torch.Tensor, **_: Any) -> Any:
        sent.append((len(gpu.launches), tensor.nbytes))
        return Mock()

    ranks = {"is_initialized": lambda: True, "get_world_size": lambda: 2}
    ranks |= {"broadcast": lambda *_: None, "all_reduce": all_reduce}
    with dry_gpu() as gpu, cuda_graphs.switched_off(), patch.multiple(dist, **ranks):
        step = trainer(preset, 1)
        step(0)
        gpu.launches, sent = [], []
        step(0)
    last = max(at for at, name in enumerate(gpu.launches) if name == "convolution_backward")
    share = sum(size for at, size in sent if at <= last) / sum(size for _, size in sent)
    yield "gradients sent to other ranks before backward ends", f"{share:.0%}"


def counts(presets: list[str]) -> Counts:
    sizes = {preset: batch for preset, _, batch in GPU_SIZES if preset in presets}
    first = next(iter(sizes))
    yield from steps(first)
    for preset in sizes:
        both = f"{network_launches(preset, False)} / {network_launches(preset, True)}"
        yield f"`{preset}` network call: launches / with `DVDP_FUSED_CONV=1`", both
    for preset, batch in sizes.items():
        name = f"`{preset}` Triton compilations: one image / batch {batch} and training too"
        yield name, compilations(preset, batch)
    yield from weight_copies(first)
    yield from overlap(first)


def counts_at(commit: str, presets: list[str]) -> dict[str, str]:
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    with tempfile.TemporaryDirectory() as tree, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tree, filter="data")
        path = os.pathsep.join([tree, f"{tree}/python", f"{tree}/tests"])
        command = [sys.executable, __file__, "--json", "--presets", *presets]
        return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def main() -> None:
    every = [preset for preset, _, _ in GPU_SIZES]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--presets", nargs="+", choices=every, default=every)
    parser.add_argument("--before", default=VERSION_0_4, help="a commit (default: version 0.4.0)")
    parser.add_argument("--json", action="store_true", help="print only the present counts")
    parser.add_argument("--write", action="store_true", help="put the table into docs/speed.md")
    options = parser.parse_args()
    if options.json:
        return print(json.dumps(dict(counts(options.presets))))
    before = counts_at(options.before, options.presets)
    header = ("count", "0.4.0" if options.before == VERSION_0_4 else options.before, "now")
    text = table(header, [(name, before[name], now) for name, now in counts(options.presets)])
    if options.write:
        fill(ROOT / "docs" / "speed.md", "counts", "Counts", text)
    return print(text)


if __name__ == "__main__":
    main()
