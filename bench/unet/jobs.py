"""One side of one row of the end-to-end benchmark. Each runs in a process of its own."""

import contextlib
import gc
import itertools
import statistics
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor.compile_fx import compile_fx
from torch.utils.flop_counter import FlopCounterMode

import dvdp
from dvdp.common.presets import PRESETS
from dvdp.unet.config import UNET_PRESETS
from dvdp_kernels.ops import convolution
from unet import peer
from unet.turns import Turns

Result = dict[str, Any]

TURNING_POINTS = (300, 600)
LEAST_SECONDS = 0.8


@dataclass(frozen=True)
class Case:
    task: str  # "sample" or "train"
    preset: str
    side: int
    batch: int
    device: torch.device
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return f"{self.task}-{self.side}-{self.batch}"

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, 3, self.side, self.side

    @property
    def pixels(self) -> int:
        return self.batch * self.side**2

    @property
    def calls(self) -> int:
        """Network calls in one timed round. Each count gives the stages their true shares."""
        if self.task == "train":
            return 3
        if self.device.type == "cuda":
            return 50 if self.pixels <= 2**19 else 20
        return 50 if self.pixels <= 2**12 else 10

    @property
    def gigabytes(self) -> int:
        """A generous bound on the device memory of either side."""
        return 2 + self.pixels // 200_000 if self.task == "sample" else 6 + self.pixels // 60_000

    def images(self) -> Tensor:
        pinned = self.device.type == "cuda"
        return torch.randint(256, self.shape, dtype=torch.uint8, pin_memory=pinned)


def gigaflops(case: Case) -> Result:
    """Of one forward pass on one image: the peer's, and ours in each stage."""

    def count(network: Any, side: int) -> float:
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, 3, side, side), torch.zeros(1, dtype=torch.int64))
        return counter.get_total_flops() / 1e9

    with torch.device("meta"):
        config = UNET_PRESETS[case.preset]
        network = dvdp.UNet(config).fast_path().network()  # The counter's hooks would turn it off.
        ours = [count(network, case.side >> stage) for stage in range(3)]
        return {"peer": count(peer.peer_unet(config), case.side), "ours": ours}


def _seconds(case: Case, run: peer.Run, calls: int) -> float:
    start = time.perf_counter()
    result = run(calls)
    torch.get_device_module(case.device).synchronize()
    seconds = time.perf_counter() - start
    if not result.isfinite().all():
        raise ArithmeticError("the result is not finite")
    return seconds


def _rounds(case: Case, run: peer.Run, calls: int) -> Result:
    """Rounds that are short are repeated. Training runs on, so that launches overlap as in use."""
    rounds = [_seconds(case, run, calls)]
    if case.task == "train" and (repeats := int(0.25 / rounds[0])) > 1:
        calls *= repeats
        rounds = []
    # A CPU's pace varies far more than a GPU's.
    least, fewest = (LEAST_SECONDS, 1) if case.device.type == "cuda" else (8 * LEAST_SECONDS, 3)
    while sum(rounds) < least or len(rounds) < fewest:
        rounds.append(_seconds(case, run, calls))
    images = case.batch * (calls if case.task == "train" else 1)
    return {"seconds": rounds, "calls": calls, "images_per_s": images / statistics.median(rounds)}


def _host_peak(run: peer.Run, calls: int) -> int:
    """The tensors alive now, and the most that a run allocates on top of them."""
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)]
    storages = [t.untyped_storage() for t in tensors if t.is_cpu and not t.is_mkldnn]
    alive = sum({s.data_ptr(): s.nbytes() for s in storages}.values())
    alive += sum(t.nbytes for t in tensors if t.is_mkldnn) + convolution.scratch_bytes()
    del tensors, storages
    with torch.profiler.profile(profile_memory=True) as profile:
        run(calls)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return alive + max(itertools.accumulate(changes, initial=0))


def _release(case: Case) -> None:
    gc.collect()
    if case.device.type == "cuda":
        torch.cuda.empty_cache()


def _warm_up(case: Case, run: peer.Run, stages: int) -> None:
    """One call in each stage, then the calls that record graphs, whose memory is what counts."""
    _seconds(case, run, stages)
    if case.device.type == "cuda":
        _release(case)
        torch.cuda.reset_peak_memory_stats()
        _seconds(case, run, 2 * stages)


def _peak(case: Case, run: peer.Run, stages: int) -> Result:
    if case.device.type == "cpu":
        return {"peak_bytes": _host_peak(run, stages)}
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return {"peak_bytes": allocated, "reserved_bytes": reserved}


def _our_run(case: Case, process: dvdp.Process) -> peer.Run:
    with case.device:
        unet = dvdp.UNet.from_preset(case.preset)
    for parameter in unet.parameters():
        # Zeros would draw less power than trained weights, and so run faster.
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.01)
    half = case.dtype != torch.float32
    if case.task == "sample":
        if case.device.type == "cuda":  # as the peer's weights are
            unet.to(case.dtype, memory_format=torch.channels_last)

        def sample(steps: int) -> Tensor:
            with torch.autocast(case.device.type, case.dtype, half):
                return process.sample(unet, case.shape, sampler="ddim", steps=steps)

        return sample
    step = dvdp.TrainStep(unet, process, dvdp.StepConfig("bf16" if half else "fp32"))
    images = case.images()
    return lambda steps: [step(images, None, n % process.stages, 1e-4) for n in range(steps)][-1][0]


def ours(case: Case, turns: Turns) -> Result:
    own = PRESETS[case.preset]["turning_points"]
    variants, results = {"turning points": TURNING_POINTS, "none": (), "preset": own}, {}
    with turns.memory(case.gigabytes * 2 // 3 + 1):
        for points in dict.fromkeys(variants.values()):
            process, calls = dvdp.Process(points), case.calls
            if case.task == "train":
                calls += -calls % process.stages
            with turns.device(alone=False):
                run, start = _our_run(case, process), time.perf_counter()
                _warm_up(case, run, process.stages)
                result = {"turning_points": points, "start_s": time.perf_counter() - start}
            with turns.device(alone=True):
                results[points] = (
                    result | _rounds(case, run, calls) | _peak(case, run, process.stages)
                )
            del run
            _release(case)
    named = {name: results[points] for name, points in variants.items()}
    return {"variants": named, "gigaflops": gigaflops(case)}


def _peer_run(case: Case, memory_format: torch.memory_format, backend: peer.Backend) -> peer.Run:
    build, data = (
        (peer.sampler, case.shape) if case.task == "sample" else (peer.trainer, case.images())
    )
    return build(UNET_PRESETS[case.preset], data, case.device, case.dtype, memory_format, backend)


def _eager_peers(case: Case, best: float) -> Result:
    """Times each eager variant briefly, and in full if it might beat the `best` so far."""
    results = {}
    for name in ("contiguous_format", "channels_last"):
        _release(case)
        try:
            run, start = _peer_run(case, getattr(torch, name), None), time.perf_counter()
            _seconds(case, run, 1)
            result = {"start_s": time.perf_counter() - start}
            if case.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            calls = 1 if result["start_s"] > 1 and case.pixels >= 2**15 else 2
            per_call = _seconds(case, run, calls) / calls
            result["images_per_s"] = (
                case.batch / per_call / (1 if case.task == "train" else case.calls)
            )
            if result["images_per_s"] > 0.85 * best:
                result |= _rounds(case, run, case.calls)
            results[f"eager {name}"] = result | _peak(case, run, 1)
        except RuntimeError as error:  # out of memory, in one of its several forms
            results[f"eager {name}"] = {"error": str(error).partition(".")[0]}
        run = None
    _release(case)
    return results


def diffusers(case: Case, turns: Turns) -> Result:
    """The compiled variant takes memory and the device only once its compilation is over."""
    if case.device.type == "cpu":
        peer.keep_freed_memory()
    torch._inductor.config.freezing = case.task == "sample"
    torch._functorch.config.force_non_lazy_backward_lowering = True
    inductor = partial(compile_fx, config_patches={"triton.cudagraphs": case.device.type == "cuda"})
    with contextlib.ExitStack() as memory:
        with contextlib.ExitStack() as warming:

            def backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
                compiled = inductor(graph, inputs)
                memory.enter_context(turns.memory(case.gigabytes))
                warming.enter_context(turns.device(alone=False))
                return compiled

            run, start = _peer_run(case, torch.channels_last, backend), turns.clock()
            torch._dynamo.config.error_on_recompile = True
            _warm_up(case, run, 1)
            result = {"start_s": turns.clock() - start}
        with turns.device(alone=True):
            result |= _rounds(case, run, case.calls) | _peak(case, run, 1)
            result["graph_skips"] = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
            del run
            torch.compiler.reset()
            return {"variants": {"compiled": result} | _eager_peers(case, result["images_per_s"])}
