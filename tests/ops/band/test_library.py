"""The ops under torch's dispatcher, compiler, exporter, autocast, streams and CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import dvdp_kernels as dk
from dense import CALLS, MAIN_CALLS, assert_matches, operands

OPS = torch.ops.dvdp_kernels


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is OPS.band_sum.default:
            self.calls.append(args)
        return op(*args, **kwargs or {})


def every_op(x, y, gain, key):
    u = dk.reverse_step(dk.subspace_update(x, gain, gain, key=key), y, gain, gain, gain, key=key)
    u, signal = dk.solver_step(u, y, (gain, gain), gain, gain, clip=1.0, keep_signal=True)
    small, z = dk.q_sample(u, 1, gain, gain, key=key)
    return dk.upsample(small + z + dk.downsample(signal), gain[0], gain[1], key=key)


def inputs_of_every_op(device, batch=2, side=8):
    x, y = torch.randn(2, batch, 3, side, side, device=device)
    gain = (torch.rand(batch, device=device), torch.rand((), device=device))
    x = x.contiguous(memory_format=torch.channels_last)
    return x, y.clone(), gain, dk.noise_key(batch, device=device)


@pytest.mark.parametrize("name", MAIN_CALLS)
def test_opcheck_of_the_primitive(native_device, name):
    x, y, h, gains, _ = operands(CALLS[name], device=native_device)
    with Recorder() as recorder:
        CALLS[name].run(x.contiguous(memory_format=torch.channels_last), y, h, gains)
    [arguments] = recorder.calls
    arguments = [
        a.detach().requires_grad_(a.is_floating_point()) if isinstance(a, torch.Tensor) else a
        for a in arguments
    ]
    assert set(torch.library.opcheck(OPS.band_sum, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "name", ["subspace_update", "reverse_step", "q_sample", "downsample", "upsample"]
)
def test_named_ops(native_device, name):
    x, y, gain, key = inputs_of_every_op(native_device)
    x.requires_grad_()
    arguments = {
        "subspace_update": (x, gain, gain),
        "reverse_step": (x, y, gain, gain, gain),
        "q_sample": (x, 1, gain, gain),
        "downsample": (x, 2),
        "upsample": (x, *gain),
    }[name]
    keywords = {} if name == "downsample" else {"key": key}
    op, function = getattr(OPS, name), getattr(dk, name)
    torch.testing.assert_close(op(*arguments, **keywords), function(*arguments, **keywords))
    assert set(torch.library.opcheck(op, arguments, keywords).values()) == {"SUCCESS"}
    tangents = [
        torch.func.jvp(lambda x, f=f: f(x, *arguments[1:], **keywords), (x,), (y,))[1]
        for f in (op, function)
    ]
    torch.testing.assert_close(*tangents)


def test_inductor_with_gradients_and_no_recompile(native_device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(every_op, backend=counter, fullgraph=True)
    for seed in range(3):
        x, y, gain, _ = inputs_of_every_op(native_device)
        key, leaves = (
            dk.noise_key(seed, device=native_device),
            (x.requires_grad_(), y.requires_grad_()),
        )
        results = [function(x, y, gain, key) for function in (compiled, every_op)]
        assert results[0].is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*[torch.autograd.grad(r.sum(), leaves) for r in results])
    assert counter.frame_count == 1


def test_new_floats_and_shapes_do_not_recompile_a_dynamic_graph():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(every_op, backend=counter, fullgraph=True, dynamic=True)
    frames = []
    for step, (batch, side) in enumerate([(5, 8), (6, 16), (7, 12), (4, 20)]):
        x, y, _, key = inputs_of_every_op("cpu", batch, side)
        gain = (0.3 + step / 10, 0.9 - step / 10)
        torch.testing.assert_close(compiled(x, y, gain, key), every_op(x, y, gain, key))
        frames.append(counter.frame_count)
    assert frames[-1] == frames[0]


def test_two_draws_in_one_graph_differ(native_device):
    @torch.compile(fullgraph=True)
    def twice(x):
        return [dk.subspace_update(x, (1.0, 1.0), (1.0, 1.0)) for _ in range(2)]

    x = torch.zeros(2, 3, 4, 4, device=native_device)
    draws = [*twice(x), *twice(x)]
    assert len({float(draw.sum()) for draw in draws}) == 4


def test_keys_can_be_made_in_a_graph():
    def noisy(x, seed):
        return dk.subspace_update(x, (1.0, 1.0), (1.0, 1.0), key=dk.noise_key(seed))

    counter = CompileCounterWithBackend("aot_eager")
    compiled, x = (
        torch.compile(noisy, backend=counter, fullgraph=True, dynamic=True),
        torch.zeros(4, 6),
    )
    for seed in range(2, 6):
        assert torch.equal(compiled(x, seed), noisy(x, seed))
    assert counter.frame_count == 1


def test_torch_func_inside_a_graph():
    x, y, gain, key = inputs_of_every_op("cpu")
    gradient = torch.func.grad(lambda x: every_op(x, y, gain, key).square().sum())
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), gradient(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(native_device, strict, tmp_path):
    class Module(torch.nn.Module):
        def forward(self, x, y, gain, key):
            return every_op(x, y, gain, key)

    batch = torch.export.Dim("batch", min=2, max=4096)
    shapes = ({0: batch}, {0: batch}, ({0: batch}, None), None)
    example = inputs_of_every_op(native_device, 4)
    program = torch.export.export(Module(), example, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "ops.pt2")
    inputs = inputs_of_every_op(native_device, 5)
    loaded = torch.export.load(tmp_path / "ops.pt2").module()
    torch.testing.assert_close(loaded(*inputs), every_op(*inputs))


def test_autocast_keeps_the_state_in_float32(backend_device):
    x, y, gain, key = inputs_of_every_op(backend_device)
    with torch.autocast(backend_device, torch.bfloat16):
        actual = every_op(x, y.bfloat16(), gain, key)
    assert actual.dtype == torch.float32
    assert_matches([actual], [every_op(x, y.bfloat16().float(), gain, key)])


def test_meta_tensors_and_inference_mode():
    assert every_op(*inputs_of_every_op("meta")).shape == (2, 3, 8, 8)
    inputs = inputs_of_every_op("cpu")
    with torch.inference_mode():
        actual = every_op(*inputs)
    assert torch.equal(actual, every_op(*inputs))


def test_default_dtype_changes_nothing():
    inputs = inputs_of_every_op("cpu")
    expected = every_op(*inputs)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(every_op(*inputs), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_tensor_subclasses_pass_through():
    class Marked(torch.Tensor):
        pass

    x = torch.randn(2, 4, 4)
    result = dk.downsample(x.as_subclass(Marked))
    assert isinstance(result, Marked)
    assert torch.equal(result, dk.downsample(x))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
class TestOnGpu:
    @pytest.fixture(autouse=True)
    def chosen(self, backend):
        with dk.use_backend(backend):
            yield

    def test_side_stream(self):
        x, y, gain, key = inputs_of_every_op("cuda")
        expected, late = every_op(x, y, gain, key), torch.zeros_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            actual = every_op(late.copy_(x), y, gain, key)
        torch.cuda.synchronize()
        assert torch.equal(actual, expected)

    def test_graph_replays_follow_inputs_and_draw_new_noise(self):
        x, y, gain, key = inputs_of_every_op("cuda")
        host_key = dk.noise_key(4)

        def step():
            keyed = [every_op(x, y, gain, k) for k in (key, host_key)]
            return keyed, dk.subspace_update(x, gain, (1.0, 1.0))

        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            keyed, drawn = step()
        for tensor in (x, *gain, key):
            tensor += 1
        graph.replay()
        assert all(map(torch.equal, keyed, step()[0]))
        first = drawn.clone()
        graph.replay()
        assert not torch.equal(drawn, first)

    def test_compiled_with_cuda_graphs(self):
        compiled = torch.compile(every_op, mode="reduce-overhead", fullgraph=True)
        for _ in range(4):
            inputs = inputs_of_every_op("cuda")
            torch.testing.assert_close(compiled(*inputs), every_op(*inputs))

    def test_no_host_wait_and_no_memory_beyond_the_result(self):
        x, y, gain, key = inputs_of_every_op("cuda", side=64)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.cuda.set_sync_debug_mode("error")
        try:
            out = dk.reverse_step(x, y, gain, gain, gain, key=key)
            assert torch.cuda.max_memory_allocated() - before == out.nbytes
            every_op(x, y, gain, None)
            every_op(x, y, gain, dk.noise_key(0))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def test_from_a_new_thread(self):
        from concurrent.futures import ThreadPoolExecutor

        inputs = inputs_of_every_op("cuda")
        expected = every_op(*inputs)
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(every_op, *inputs).result(), expected)

    def test_mixed_devices_are_refused(self):
        x, y, gain, _ = inputs_of_every_op("cuda")
        with pytest.raises(ValueError, match="model_out is on cpu"):
            dk.reverse_step(x, y.cpu(), gain, gain)
        with pytest.raises(ValueError, match="gain is on cpu"):
            dk.subspace_update(x, (gain[0].cpu(), 1.0))
