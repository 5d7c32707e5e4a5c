"""`group_norm` on every back end, against torch's own ops in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dvdp_kernels as dk
from dvdp_kernels.ops.group_norm import add_up
from dvdp_kernels.runtime import cpu

GPU = torch.cuda.is_available()
IMAGES = ("x", "residual", "skip")
PARTS = ("x_bias", "residual", "skip", "weight", "bias", "scale", "shift")
# Of the largest value: a few roundings of each type.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float64: 1e-11}
TRITON = pytest.param("triton", marks=[pytest.mark.gpu] if GPU else [])


def on(backend):
    return "cuda" if GPU and backend == "triton" else "cpu"


@pytest.fixture(params=["reference", "cpu", TRITON])
def device(request):
    with dk.use_backend(request.param):
        yield on(request.param)


@pytest.fixture(params=[False, True], ids=["channels-last", "contiguous"])
def planar(request):
    return request.param


def operands(shape, device, parts=PARTS, dtype=torch.float32, extra=0, planar=False):
    """`extra` of the channels come from the skip, if there is one."""
    generator = torch.Generator().manual_seed(0)
    samples, channels, *space = shape
    own = channels - extra * ("skip" in parts)
    shapes = {
        "x": (samples, own, *space),
        "residual": (samples, own, *space),
        "skip": (samples, channels - own, *space),
        "x_bias": (own,),
        "weight": (channels,),
        "bias": (channels,),
        "scale": (samples, channels),
        "shift": (samples, channels),
        "conv_weight": (5, channels, 3, 1),
    }
    made = {}
    for name in ("x", *parts):
        tensor = torch.randn(shapes[name], generator=generator).to(device, dtype)
        if name in IMAGES and not planar:
            tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        made[name] = tensor.requires_grad_()
    return made


def unfused(x, groups, silu=False, mask=1, **parts):
    def spread(name):
        table = parts.get(name, x.new_zeros(1))
        return table.reshape(*table.shape, *[1] * (x.dim() - 2))

    total = x + spread("x_bias") + parts.get("residual", 0)
    total = torch.cat([total, parts["skip"]], 1) if "skip" in parts else total
    y = F.group_norm(total.contiguous(), groups) * (spread("weight") if "weight" in parts else 1)
    y = (y + spread("bias")) * (1 + spread("scale")) + spread("shift")
    y = (F.silu(y) if silu else y) * mask
    return F.conv2d(y, parts["conv_weight"], padding=(1, 0)) if "conv_weight" in parts else y, total


def assert_near(actual, expected, tolerance, name=""):
    assert actual.shape == expected.shape, name
    if expected.numel():
        error = (actual.double() - expected.double()).abs().max()
        assert error <= tolerance * max(1, expected.abs().max()), name


def check(tensors, groups, silu=True, return_sum=True, dropout=0.0):
    x = tensors["x"]
    tolerance, mask, dropping = TOLERANCE[x.dtype], 1, {}
    wide = {name: t.detach().double().requires_grad_() for name, t in tensors.items()}
    if dropout:
        dropping = {"dropout": dropout, "dropout_seed": torch.tensor(-(7**22), device=x.device)}
        zeros = torch.zeros_like(unfused(groups=groups, **wide)[1])
        with dk.use_backend("reference"):
            mask = dk.group_norm(zeros, 1, bias=zeros.new_ones(zeros.shape[1]), **dropping)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = dk.group_norm(
            groups=groups, silu=silu, return_sum=return_sum, **dropping, **tensors
        )
        results = results if return_sum else (results,)
        expected = unfused(groups=groups, silu=silu, mask=mask, **wide)[: len(results)]
        torch.manual_seed(1)
        upstream = [torch.randn_like(result) for result in results]
        grads = torch.autograd.grad(results, list(tensors.values()), upstream)
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == x.dtype
        assert_near(result, wanted, tolerance)
    wanted_grads = torch.autograd.grad(
        expected, list(wide.values()), [u.double() for u in upstream]
    )
    # The small operands' gradients add up one rounded term for each pixel.
    terms = max(1, x.numel() // max(1, x.shape[1])) ** 0.25
    for name, grad, wanted in zip(tensors, grads, wanted_grads, strict=True):
        assert_near(grad, wanted, tolerance * (1 if name in IMAGES else terms), name)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_everything_at_once_with_a_group_across_the_skip(device, dtype, planar):
    tensors = operands((2, 48, 5, 3), device, (*PARTS, "conv_weight"), dtype, 16, planar)
    check(tensors, 4, dropout=0.25)


@pytest.mark.parametrize("parts", [(), ("x_bias", "scale", "shift"), ("residual", "skip")])
def test_many_rows_are_shared_out(device, parts, planar):
    tensors = operands((1, 32, 37, 41), device, parts, extra=16, planar=planar)
    check(tensors, 4, return_sum="skip" in parts, dropout=0.1 * ("scale" in parts))


@pytest.mark.parametrize("parts", [("weight",), ("residual", "skip")])
@pytest.mark.parametrize("samples", [1, 3])
def test_a_bias_for_each_sample(device, parts, samples, planar):
    tensors = operands((samples, 24, 19, 17), device, parts, extra=8, planar=planar)
    embedding = torch.randn(samples, 50, generator=torch.Generator().manual_seed(2)).to(device)
    tensors["x_bias"] = embedding[:, : tensors["x"].shape[1]].requires_grad_()
    check(tensors, 4, return_sum="skip" in parts)


@pytest.mark.parametrize(
    "shape", [(3, 8), (2, 6, 7), (1, 4, 2, 3, 5), (2, 1, 3, 3), (2, 600, 2, 1)]
)
def test_any_rank_and_width(device, shape, planar):
    tensors = operands(shape, device, ("weight", "bias"), planar=planar)
    check(tensors, 1, silu=False, return_sum=False)


@pytest.mark.parametrize("backend", ["cpu", TRITON])
def test_drawn_shapes_parts_and_strides(backend):
    @settings(max_examples=150 if backend == "cpu" else 12, deadline=None, derandomize=True)
    @given(st.data())
    def run(data):
        groups, size = data.draw(st.integers(1, 5)), data.draw(st.integers(2, 9))
        sides = [data.draw(st.integers(2, 19)) for _ in range(2)]
        shape = (data.draw(st.integers(1, 3)), groups * size, *sides)
        parts = data.draw(st.lists(st.sampled_from(PARTS), unique=True))
        dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
        tensors = operands(shape, on(backend), parts, dtype, data.draw(st.integers(1, size - 1)))
        for name, tensor in tensors.items():
            tensors[name] = data.draw(st.sampled_from(LAYOUTS))(tensor.detach()).requires_grad_()
        flags = data.draw(st.tuples(st.booleans(), st.booleans(), st.sampled_from([0, 0.3])))
        with dk.use_backend(backend):
            check(tensors, groups, *flags)

    run()


def misaligned(tensor):
    buffer = tensor.new_empty(tensor.numel() + 1)
    return buffer.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def every_other(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


LAYOUTS = [torch.clone, torch.Tensor.contiguous, misaligned, every_other]


@pytest.mark.parametrize("kernel", range(min(cpu.instruction_set(), cpu.AVX512) + 1))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_instruction_set(kernel, dtype, planar, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", lambda: kernel)
    with dk.use_backend("cpu"):
        check(operands((2, 42, 19, 17), "cpu", PARTS, dtype, 5, planar), 6, dropout=0.2)


@pytest.mark.parametrize("shape", [(1, 32, 41, 39), (4, 32, 41, 39), (1, 360, 11, 9)], ids=str)
def test_cpu_results_do_not_depend_on_the_threads(shape, planar):
    tensors = operands(shape, "cpu", extra=21, planar=planar)
    check(tensors, 4)
    before, outcomes = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            y = dk.group_norm(groups=4, silu=True, **tensors)
            outcomes.append((y, *torch.autograd.grad(y, list(tensors.values()), y.detach())))
    finally:
        torch.set_num_threads(before)
    for first, *others in zip(*outcomes, strict=True):
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("shape", [(3, 6, 5, 7), (2, 384, 9, 4)])
def test_the_sum_alone(backend, shape):
    x, x_bias, residual = operands(shape, on(backend), ("x_bias", "residual")).values()
    with dk.use_backend(backend):
        assert_near(add_up(x, x_bias, residual), x + x_bias[:, None, None] + residual, 1e-6)


def test_the_layout_is_kept(device):
    x = torch.randn(2, 8, 4, 4, device=device)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        results = dk.group_norm(x.contiguous(memory_format=memory_format), 2, return_sum=True)
        assert all(result.is_contiguous(memory_format=memory_format) for result in results)


def test_a_large_mean_does_not_cancel_the_variance(device, planar):
    x = operands((1, 8, 24, 24), device, (), planar=planar)["x"] + 3000
    assert_near(dk.group_norm(x, 2), F.group_norm(x.double(), 2), 3e-4)


def test_an_outlier_that_a_plane_s_sums_start_from_costs_no_digits():
    x = operands((1, 2, 300, 300), "cpu", (), planar=True)["x"].detach()
    x[0, 0, 100, 0] = 1000
    assert_near(dk.group_norm(x, 1), F.group_norm(x.double(), 1), 2e-6)


def test_both_dense_layouts_and_half_precision_tables_are_read_in_place(planar):
    tensors = operands((2, 16, 6, 6), "cpu", PARTS, torch.bfloat16, 4, planar)
    with torch.no_grad():
        dk.group_norm(groups=4, **tensors)
        with torch.profiler.profile() as profile:
            dk.group_norm(groups=4, **tensors)
    assert not any("copy" in event.name for event in profile.events())


def test_hooks_may_change_the_layout_of_what_is_saved(device):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
        check(operands((2, 8, 3, 3), device, extra=2), 2)


@pytest.mark.parametrize(("side", "by_torch"), [(8, True), (128, False)])
def test_a_small_bare_call_trains_in_torch(side, by_torch):
    tensors = operands((2, 8, side, side), "cpu", ("weight", "bias"), planar=True)
    check(tensors, 2, silu=False, return_sum=False)
    assert ("NativeGroupNorm" in dk.group_norm(groups=2, **tensors).grad_fn.name()) == by_torch


def test_freed_storage_is_refused():
    weight = torch.ones(8)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        dk.group_norm(torch.ones(1, 8, 2, 2), 2, weight)


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_extreme_activations_and_nan(device):
    x = torch.zeros(2, 6, 2, 2, device=device)
    x[1, 0, 0, 0] = torch.nan
    bias = torch.tensor([-1e30, -100, -20, 0, 100, 1e30], device=device)
    y = dk.group_norm(x, 3, bias=bias, silu=True)
    torch.testing.assert_close(y[0, :, 0, 0], F.silu(bias))
    assert y[1, :2].isnan().all()
    assert torch.equal(y[1, 2:], y[0, 2:])


@pytest.mark.parametrize("shape", [(0, 8, 4, 4), (2, 8, 0, 4)])
def test_empty_in_empty_out(device, shape):
    tensors = operands(shape, device, ("weight",))
    y = dk.group_norm(groups=2, **tensors)
    y.sum().backward()
    assert y.shape == shape
    assert not tensors["weight"].grad.any()


def test_a_gradient_of_stride_zero_twice_leaves_the_inputs_alone(device):
    tensors = operands((2, 8, 3, 3), device, extra=2)
    before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    loss = dk.group_norm(groups=2, silu=True, **tensors).sum()
    wanted = torch.autograd.grad(unfused(groups=2, silu=True, **tensors)[0].sum(), tensors["x"])[0]
    for _ in range(2):
        assert_near(torch.autograd.grad(loss, tensors["x"], retain_graph=True)[0], wanted, 2e-5)
    assert all(torch.equal(tensors[name], before[name]) for name in before)


def test_the_sum_alone_has_a_gradient(device):
    tensors = operands((1, 4, 2, 2), device, ("x_bias", "conv_weight"))
    dk.group_norm(groups=2, return_sum=True, **tensors)[1].sum().backward()
    assert tensors["x"].grad.eq(1).all()
    assert tensors["x_bias"].grad.eq(4).all()


def test_backward_stores_one_image():
    tensors, stored = operands((2, 16, 8, 8), "cpu", (*PARTS, "conv_weight"), extra=4), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: stored.append(t) or t, lambda t: t):
        _, total = dk.group_norm(groups=4, silu=True, dropout=0.5, return_sum=True, **tensors)
    assert [t.data_ptr() for t in stored if t.shape[2:] == (8, 8)] == [total.data_ptr()]


def test_dropout_has_its_rate_and_no_pattern():
    x, bias = torch.zeros(4, 32, 64, 64), torch.ones(32)
    seeds = (0, 1, 2**32, 2**63 - 1)
    masks = [
        dk.group_norm(x, 1, None, bias, dropout=0.25, dropout_seed=torch.tensor(s)) for s in seeds
    ]
    masks += [dk.group_norm(x, 1, None, bias, dropout=0.25) for _ in range(2)]
    assert masks[0].unique().tolist() == pytest.approx([0, 4 / 3])
    pairs = [
        *itertools.combinations(masks, 2),
        *[(m, m.roll(1, d)) for m in masks for d in range(4)],
    ]
    noise = x.numel() ** -0.5
    assert all(abs(mask.mean() - 1) < 3 * noise for mask in masks)
    assert all(abs(((a - 1) * (b - 1)).mean()) < 2 * noise for a, b in pairs)


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"x": torch.zeros(2, 8, 4, 4, dtype=torch.int32)}, TypeError, "x cannot"),
        ({"x": None}, TypeError, "x must"),
        ({"x": torch.zeros(8)}, ValueError, "x must have shape"),
        ({"groups": 3}, ValueError, "groups"),
        ({"groups": 0}, ValueError, "groups"),
        ({"eps": -1.0}, ValueError, "eps"),
        ({"dropout": 1.0}, ValueError, "dropout"),
        ({"dropout": 0.5, "dropout_seed": torch.zeros(())}, TypeError, "dropout_seed"),
        ({"weight": torch.zeros(7)}, ValueError, "weight"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "bias is on meta"),
        ({"x_bias": torch.zeros(3, 8)}, ValueError, "x_bias"),
        ({"scale": torch.zeros(1, 8)}, ValueError, "scale"),
        ({"residual": torch.zeros(2, 8, 4, 2)}, ValueError, "residual"),
        ({"skip": torch.zeros(2, 2, 4, 2)}, ValueError, "skip"),
        ({"skip": torch.zeros(2)}, ValueError, "skip"),
        ({"conv_weight": torch.zeros(4, 8, 2, 2)}, ValueError, "conv_weight"),
    ],
)
def test_bad_arguments_are_named(change, error, named):
    with pytest.raises(error, match=named):
        dk.group_norm(**{"x": torch.zeros(2, 8, 4, 4), "groups": 2} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(128, 384, 16, 16), (2, 128, 256, 256), (3, 896, 8, 8)], ids=str)
def test_the_networks_sizes(shape, dtype, planar):
    check(operands(shape, "cuda", PARTS, dtype, 64, planar), 32, dropout=0.1)


@pytest.mark.gpu
def test_more_samples_than_a_grid_axis_holds():
    check(operands((70000, 8, 2, 2), "cuda", ("weight", "scale")), 2)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.empty(258, 256, 256, 128, device="cuda", dtype=torch.bfloat16).normal_()
    x = x.permute(0, 3, 1, 2).requires_grad_()
    last = x[-1:].detach().clone().requires_grad_()
    results = []
    for image in (x, last):
        y = dk.group_norm(image, 32, silu=True)
        results.append((y[-1].detach().clone(), torch.autograd.grad(y, image, y)[0][-1].clone()))
    for among_many, alone in zip(*results, strict=True):
        assert_near(among_many, alone, TOLERANCE[torch.bfloat16])


@pytest.mark.gpu
def test_side_stream_and_graph_replay():
    x = torch.randn(2, 64, 64, 64, device="cuda").contiguous(memory_format=torch.channels_last)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        dk.group_norm(x, 16, dropout=0.5)
    with torch.cuda.graph(graph, stream=stream):
        y = dk.group_norm(x, 16, dropout=0.5)
    masks = []
    for _ in range(2):
        x.normal_()
        graph.replay()
        masks.append(y != 0)
        assert_near(y, 2 * F.group_norm(x, 16) * masks[-1], 2e-5)
    assert not torch.equal(*masks)
