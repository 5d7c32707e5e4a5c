"""Every band op beside eager PyTorch, torch.compile and a copy of the same bytes.

It runs on the GPU if there is one. Times are per call through the public function, host cost
included; the `graph` contenders replay the same calls from a CUDA graph.
"""

import contextlib
import fcntl
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
import torch._functorch.config
from torch import Tensor

import dvdp_kernels as dk
from ops.baselines import WAYS, Plain
from ops.cases import CASES, OPS, Case

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
ROUNDS, SECONDS_PER_ROUND = (7, 0.001) if ON_GPU else (5, 0.008)
CALLS_PER_GRAPH = 10

Run = Callable[[], Any]

# Backward is timed over and over on one graph, so it must not consume its saved tensors.
torch._functorch.config.donated_buffer = False


def contenders(case: Case) -> list[str]:
    names = ["dvdp", "eager", "compile", "copy", *["triton"] * ON_GPU]
    graphs = [f"{name} graph" for name in names if ON_GPU]
    return [*names, *graphs, *["dvdp without key"] * case.draws_noise]


def clock() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(run: Run, calls: int = 1) -> float:
    start = clock()
    for _ in range(calls):
        run()
    return (clock() - start) / calls


def ways_to_compile(case: Case) -> list[Plain]:
    """Compiling every way would take hours, so these are the winners of trials at large shapes."""
    if case.direction == "backward":
        poolings = ["reshape"]
    elif ON_GPU:
        poolings = ["avg_pool"] if case.draws_noise else ["avg_pool", "flips"]
    else:
        poolings = ["slices" if case.op == "downsample" else "reshape"]
    return [Plain(pooling, in_place=False) for pooling in poolings]


@functools.cache
def compiled(case: Case, way: Plain) -> Callable[..., Any]:
    op = OPS[case.op]

    def plain(x: Tensor, y: Tensor | None, gains: Any) -> Any:
        return op(way, x, y, gains)

    # Code of its own, or each call would first fail the guards of every other case.
    plain.__code__ = plain.__code__.replace()
    # On a CPU, torch's own generator is several times as fast as the one that Inductor inlines.
    options = {"fallback_random": not ON_GPU}
    return torch.compile(plain, dynamic=False, fullgraph=True, options=options)


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


class Workload:
    """One case's inputs, and each contender's way to run it."""

    def __init__(self, case: Case) -> None:
        self.case, self.inputs = case, case.inputs(DEVICE)
        self.images = [image for image in self.inputs[:2] if image is not None]
        self.key = dk.noise_key(0, device=DEVICE)
        with torch.no_grad():
            results = as_tuple(OPS[case.op](dk, *self.inputs, key=self.key))
        moved = results if case.direction == "forward" else results[:1]
        self.bytes = sum(tensor.nbytes for tensor in (*self.images, *moved))
        self.upstream = torch.randn_like(results[0])
        self.expected = as_tuple(self.run_of("dvdp")())

    def run_of(self, contender: str) -> Run:
        op = OPS[self.case.op]
        if contender == "copy":
            source, target = torch.randn(2, self.bytes // 8, device=DEVICE)
            return lambda: target.copy_(source)
        if contender == "eager":
            return self._pass(self.best_eager)
        if contender == "compile":
            return self._pass(self.best_compiled)
        if contender == "dvdp without key":
            return self._pass(functools.partial(op, dk))
        return self._pass(functools.partial(op, dk, key=self.key))

    @functools.cached_property
    def best_eager(self) -> Callable[..., Any]:
        return self._fastest([functools.partial(OPS[self.case.op], way) for way in WAYS])

    @functools.cached_property
    def best_compiled(self) -> Callable[..., Any]:
        return self._fastest([compiled(self.case, way) for way in ways_to_compile(self.case)])

    def _fastest(self, functions: list[Callable[..., Any]]) -> Callable[..., Any]:
        def trial(function: Callable[..., Any]) -> float:
            run = self._pass(function)
            calls = 3 if seconds(run) < 0.01 else 1
            return min(seconds(run, calls) for _ in range(calls))

        return min(functions, key=trial)

    def _pass(self, function: Callable[..., Any]) -> Run:
        if self.case.direction == "forward":
            return functools.partial(function, *self.inputs)
        out = as_tuple(function(*self.inputs))[0]
        return functools.partial(
            torch.autograd.grad, out, self.images, self.upstream, retain_graph=True
        )

    def check(self, results: Any) -> None:
        """The same job: the same values, or with fresh noise the same spread."""
        for actual, expected in zip(as_tuple(results), self.expected, strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            actual, expected = (t[:2].float() for t in (actual, expected))
            if self.case.draws_noise:
                assert abs(actual.std() / expected.std() - 1) < 0.02 + 5 / actual.numel() ** 0.5
            else:
                # bfloat16 baselines round their intermediates, and so clip some other values.
                assert (actual - expected).abs().mean() < 0.01 * expected.abs().mean()


workload_of = functools.lru_cache(maxsize=1)(Workload)


def peak_bytes(run: Run) -> int:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        run()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events), default=0))


def warm_up(run: Run, size: int) -> None:
    """Large CPU results are mapped afresh, and a virtual machine is slow to supply the first."""
    if not ON_GPU and size > 2**25:
        end = clock() + 1
        for _ in range(10):
            if clock() < end:
                run()


def replay_of(run: Run) -> Run:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for _ in range(CALLS_PER_GRAPH):
            run()
    finally:
        graph.capture_end()
    return graph.replay


def backend_of(contender: str) -> Any:
    return dk.use_backend("triton") if contender == "triton" else contextlib.nullcontext()


@pytest.fixture(scope="module", autouse=True)
def machine(request: pytest.FixtureRequest) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if ON_GPU:
            # Graphs cannot be captured on the default stream, and backward uses forward's.
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        if turns := request.config.getoption("--turns"):
            lock = stack.enter_context(open(turns, "a"))
            fcntl.flock(lock, fcntl.LOCK_SH)
            items: list[Any] = [i for i in request.session.items if i.module is request.module]
            for case, name in (map(item.callspec.params.get, ("case", "name")) for item in items):
                if name in ("compile", "triton"):
                    with backend_of(name):
                        workload_of(case).run_of(name)()
            workload_of.cache_clear()
            torch.cuda.empty_cache()
            fcntl.flock(lock, fcntl.LOCK_UN)
            fcntl.flock(lock, fcntl.LOCK_EX)
        # An idle core takes a while to reach its full clock.
        warm = time.perf_counter() + 0.5
        while clock() < warm:
            torch.ones(1, device=DEVICE)
        yield


@pytest.mark.benchmark(timer=clock, disable_gc=True)
@pytest.mark.parametrize(
    ("case", "name"), [(case, name) for case in CASES for name in contenders(case)], ids=str
)
def test_op(benchmark: Any, case: Case, name: str) -> None:
    workload, contender = workload_of(case), name.removesuffix(" graph")
    benchmark.group = str(case)
    result_bytes = sum(result.nbytes for result in workload.expected)
    benchmark.extra_info.update(
        contender=name, bytes=workload.bytes, result_bytes=result_bytes, calls=1
    )
    with backend_of(contender):
        timed = run = workload.run_of(contender)
        results = run()
        if contender != "copy":
            workload.check(results)
        del results
        if name != contender:
            timed, benchmark.extra_info["calls"] = replay_of(run), CALLS_PER_GRAPH
            timed()
        elif contender != "copy":
            benchmark.extra_info["peak_bytes"] = peak_bytes(run)
        warm_up(timed, workload.bytes)
        iterations = 1 + int(SECONDS_PER_ROUND / seconds(timed))
        if iterations > 1:  # one call alone pays for the clock
            iterations = 1 + int(SECONDS_PER_ROUND / seconds(timed, iterations))
        benchmark.pedantic(timed, rounds=ROUNDS, iterations=iterations)
    if ON_GPU and name != contender:
        del timed
        torch.cuda.empty_cache()
