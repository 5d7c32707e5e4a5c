"""Each way to run a task, and its measurement."""

import ctypes
import gc
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import dvdp
from dvdp.common.hardware import PRECISIONS
from dvdp_kernels.ops.convolution import is_emulated

from .tasks import TASKS, Call, Task

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
Run = Callable[[], Tensor]


def contestants_for(task: str, precision: str, device: str) -> list[str]:
    names = ["eager", "eager-channels-last", "compiled", "fused"]
    # Without the instructions, OpenVINO would compute in float32 whatever it is asked for.
    converts = device == "cpu" and not TASKS[task].trains and not is_emulated(PRECISIONS[precision])
    return names + ["openvino"] * converts


def seeded(task: Task, batch: int) -> tuple[Tensor, ...]:
    torch.manual_seed(0)
    return task.inputs(batch)


def load(task: Task) -> Call:
    torch.manual_seed(0)
    return Call(task).train(task.trains)


def by_torch(name: str, task: Task, batch: int, dtype: torch.dtype, device: str) -> Run:
    stored = torch.float32 if task.trains else dtype
    model: Any = load(task).to(device, stored)
    inputs = [t.to(device, stored if t.is_floating_point() else None) for t in seeded(task, batch)]
    if name in ("eager-channels-last", "compiled") or (name == "fused" and device == "cuda"):
        model.to(memory_format=torch.channels_last)
    if name == "fused":
        dvdp.fuse(model)
    elif name == "compiled":
        options = {"freezing": not task.trains, "triton.cudagraphs": device == "cuda"}
        model.compile(options=options, dynamic=False)
    if not task.trains:
        return torch.no_grad()(lambda: model(*inputs))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step() -> Tensor:
        with torch.autocast(device, dtype, dtype != stored):
            output = model(*inputs)
        (output.float() - inputs[0]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return output.detach()

    return step


def convert(task_name: str, path: Path) -> None:
    import openvino

    task = TASKS[task_name]
    with torch.no_grad():
        converted = openvino.convert_model(load(task), example_input=seeded(task, 1))
    openvino.save_model(converted, path, compress_to_fp16=False)


def by_openvino(task_name: str, batch: int, precision: str, cache: str) -> Run:
    import openvino

    if not (path := Path(cache, f"{task_name}.xml")).exists():
        worker = multiprocessing.get_context("spawn").Process(
            target=convert, args=(task_name, path)
        )
        worker.start()
        worker.join()
    inputs = [t.numpy() for t in seeded(TASKS[task_name], batch)]
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({index: array.shape for index, array in enumerate(inputs)})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision.replace("fp", "f"),
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: torch.from_numpy(request.infer(inputs, share_inputs=True, share_outputs=True)[0])


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(
    name: str, task: str, batch: int, precision: str, device: str, cache: str, seconds: float
) -> dict[str, Any]:
    """Peak memory is that of the timed calls, weights included, beyond the imported libraries."""
    torch.backends.cudnn.benchmark = True
    before = resident_bytes("VmRSS")
    if name == "openvino":
        run = by_openvino(task, batch, precision, cache)
    else:
        run = by_torch(name, TASKS[task], batch, PRECISIONS[precision], device)

    def timed() -> tuple[float, Tensor]:
        start, output = time.perf_counter(), run().cpu()
        return time.perf_counter() - start, output

    first, output = timed()
    output = output.flatten()[:: output.numel() // 500].tolist()
    for _ in range(3 if device == "cuda" else 0):  # Graphs are recorded at a later call.
        timed()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = [timed()[0]]
    while sum(times) < seconds or (len(times) < 3 and sum(times) < 3 * seconds):
        times.append(timed()[0])
    peak = (
        torch.cuda.max_memory_reserved() if device == "cuda" else resident_bytes("VmHWM") - before
    )
    return {
        "seconds": statistics.median(times),
        "first_seconds": first,
        "peak_bytes": peak,
        "output": output,
    }
