"""The Winograd kernels, against torch's convolution in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dvdp_kernels as dk
from dvdp_kernels.ops import convolution
from dvdp_kernels.ops.convolution import Layer, Scheme
from dvdp_kernels.runtime import cpu

pytestmark = pytest.mark.usefixtures("same_threads_afterwards")
each_kernel = pytest.mark.parametrize("kernel", range(cpu.AVX2, cpu.instruction_set() + 1))
KINDS = {
    "linear": (Scheme.POINTWISE, (), F.linear),
    "1x1": (Scheme.POINTWISE, (1, 1), F.conv2d),
    "3x3": (Scheme.SAME, (3, 3), lambda x, w, b: F.conv2d(x, w, b, padding=1)),
    "strided": (Scheme.REDUCE, (3, 3), lambda x, w, b: F.conv2d(x, w, b, 2, 1)),
    "upsampled": (
        Scheme.ENLARGE,
        (3, 3),
        lambda x, w, b: F.conv2d(x.repeat_interleave(2, 2).repeat_interleave(2, 3), w, b, 1, 1),
    ),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def error(actual, expected):
    return float((actual.detach() - expected.detach()).norm() / expected.detach().norm())


def problem(kernel, kind, shape, outputs, draw=torch.randn):
    """A layer, torch's function for it, and float64 x, weight, bias and the result's gradient."""
    scheme, taps, function = KINDS[kind]
    x = draw(shape).movedim(1, -1 if kind == "linear" else 1).double()
    weight, bias = draw((outputs, shape[1], *taps)).double(), draw((outputs,)).double()
    grad = draw(function(x, weight, bias).shape).double()
    return Layer(kernel, scheme, weight.shape), function, x, weight, bias, grad


def with_gradients(function, x, weight, bias, grad):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    y = function(*leaves)
    return y, *torch.autograd.grad(y, leaves, grad)


def ours(layer, x, weight, bias, grad):
    x, grad = x.to(layer.dtype), grad.to(layer.dtype)
    return with_gradients(lambda *a: convolution.apply(layer, *a), x, weight, bias.float(), grad)


def small_integers(shape):
    return torch.randint(-2, 3, shape)


@each_kernel
@each_kind
@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    sizes=st.tuples(st.integers(1, 3), *[st.integers(1, 8)] * 2, *[st.integers(1, 13)] * 2),
    channels_last=st.booleans(),
    weight_dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    threads=st.integers(1, 3),
)
def test_is_exact_on_small_integers(kernel, kind, sizes, channels_last, weight_dtype, threads):
    samples, inputs, outputs, *sides = sizes
    torch.manual_seed(sum(sizes))
    shape = (samples, 16 * inputs, *sides)
    layer, function, x, weight, bias, grad = problem(
        kernel, kind, shape, 16 * outputs, small_integers
    )
    expected = with_gradients(function, x, weight, bias, grad)
    if channels_last:
        x, weight = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, weight))
    torch.set_num_threads(threads)
    actual = ours(layer, x, weight.to(weight_dtype), bias, grad)
    for found, wanted in zip(actual, expected, strict=True):
        assert torch.equal(found, wanted.to(found.dtype))
    (frozen,) = convolution.freeze([(layer, weight.to(weight_dtype), bias)])
    assert torch.equal(frozen(x.to(layer.dtype)), actual[0])
    assert actual[0].stride(-1 if kind == "linear" else 1) == 1


@each_kernel
@each_kind
@pytest.mark.parametrize(("threads", "samples"), [(1, 3), (2, 4), (6, 2), (12, 1)])
def test_many_tiles_are_summed_in_parts(kernel, kind, threads, samples):
    torch.manual_seed(0)
    layer, function, *tensors = problem(kernel, kind, (samples, 48, 34, 37), 80, small_integers)
    expected = with_gradients(function, *tensors)
    torch.set_num_threads(threads)
    x, weight, bias, grad = tensors
    for dtype in (torch.float32, torch.bfloat16):
        for found, wanted in zip(
            ours(layer, x, weight.to(dtype), bias, grad), expected, strict=True
        ):
            assert torch.equal(found, wanted.to(found.dtype))


@each_kernel
@each_kind
def test_rounding_stays_near_that_of_a_direct_sum(kernel, kind):
    torch.manual_seed(0)
    layer, function, x, weight, bias, grad = problem(kernel, kind, (2, 256, 16, 15), 64)
    x, weight, grad = F.silu(x).to(layer.dtype), weight.float(), grad.to(layer.dtype)
    exact = with_gradients(function, x.double(), weight.double(), bias, grad.double())
    direct = with_gradients(function, x, weight.to(layer.dtype), bias.to(layer.dtype), grad)
    found = ours(layer, x, weight, bias, grad)
    for index in range(3):
        assert error(found[index], exact[index]) < 3 * error(direct[index], exact[index])


@each_kernel
@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    sizes=st.tuples(st.integers(1, 3), *[st.integers(4, 7)] * 2, *[st.integers(16, 45)] * 2),
    channels_last=st.booleans(),
    threads=st.integers(1, 3),
)
def test_wide_tiles_round_within_a_few_direct_sums(kernel, sizes, channels_last, threads):
    samples, inputs, outputs, *sides = sizes
    torch.manual_seed(sum(sizes))
    layer, function, *tensors = problem(kernel, "3x3", (samples, 16 * inputs, *sides), 16 * outputs)
    x, weight, bias, grad = (t.to(layer.dtype) for t in tensors)
    weight = weight.to(memory_format=torch.channels_last) if channels_last else weight
    exact = with_gradients(function, *(t.double() for t in (x, weight, bias, grad)))
    torch.set_num_threads(threads)
    found = ours(layer, x, weight, bias, grad)
    assert all(
        error(*pair) < 16 * torch.finfo(layer.dtype).eps for pair in zip(found, exact, strict=True)
    )
    (frozen,) = convolution.freeze([(layer, weight, bias)])
    assert torch.equal(frozen(x[-1:]), found[0][-1:])


@each_kernel
def test_large_filters_are_packed_block_by_block(kernel):
    torch.manual_seed(0)
    layer, function, x, weight, bias, _ = problem(
        kernel, "3x3", (23, 512, 8, 8), 672, small_integers
    )
    expected = function(x.float(), weight.float(), bias.float())
    assert torch.equal(layer.convolve(x.to(layer.dtype), weight, bias), expected.to(layer.dtype))


@each_kernel
@each_kind
def test_neither_the_batch_nor_the_threads_change_an_image(kernel, kind):
    torch.manual_seed(0)
    layer, _, x, weight, _, _ = problem(kernel, kind, (5, 32, 10, 14), 192)
    x = x.to(layer.dtype)
    x[0], x[2] = torch.nan, torch.inf
    alone = layer.convolve(x[1:2], weight)
    for count in (1, 3, 7):
        torch.set_num_threads(count)
        assert torch.equal(layer.convolve(x, weight)[1:2], alone)


@each_kernel
@each_kind
def test_an_empty_batch(kernel, kind):
    layer, function, *tensors = problem(kernel, kind, (0, 16, 4, 4), 32)
    for found, wanted in zip(
        ours(layer, *tensors), with_gradients(function, *tensors), strict=True
    ):
        assert torch.equal(found.double(), wanted)


@each_kernel
def test_taps_that_meet_no_pixel_get_no_gradient(kernel):
    """AdamW would turn any rounding error there into steps of full size."""
    layer, _, *tensors = problem(kernel, "3x3", (3, 16, 1, 1), 16)
    assert ours(layer, *tensors)[2].abs().sum((0, 1)).count_nonzero() == 1


@each_kernel
def test_what_does_not_fit_never_reaches_the_kernel(kernel):
    for shape in ((16, 3, 3, 3), (8, 16, 3, 3), (16, 16, 1, 1), (16, 16, 3), (16,)):
        with pytest.raises(ValueError, match="no SAME kernel"):
            Layer(kernel, Scheme.SAME, torch.Size(shape))
    layer, _, x, weight, bias, _ = problem(kernel, "3x3", (1, 16, 8, 8), 16)
    x, weight = x.to(layer.dtype), weight.float()
    misuses = [
        *[(layer.convolve, bad, weight) for bad in (x[0], x[:, :8], x.half(), x.to("meta"))],
        (layer.convolve, x, weight[:8]),
        (layer.convolve, x, weight, bias[:8]),
        (layer.input_gradient, x[..., :7], weight, x.shape),
        (layer.weight_gradient, x[..., :7], x, weight),
    ]
    for method, *arguments in misuses:
        with pytest.raises(ValueError, match="not fit"):
            method(*arguments)
    with pytest.raises(ValueError, match="cannot write"):
        layer.weight_gradient(x, x, weight.mT)


def test_the_reference_back_end_does_without_it():
    with dk.use_backend("reference"):
        assert convolution.layer_for(torch.zeros(16, 16, 3, 3), torch.float32) is None


@each_kernel
@each_kind
def test_second_and_batched_derivatives(kernel, kind):
    torch.manual_seed(0)
    layer, function, *tensors, grad = problem(kernel, kind, (2, 16, 5, 4), 32)
    results = []
    for run, dtype in (
        (lambda *a: convolution.apply(layer, *a), layer.dtype),
        (function, grad.dtype),
    ):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
        y, grads = run(*leaves), torch.stack([grad, grad.flip(0)]).to(dtype)
        batched = torch.autograd.grad(y, leaves, grads, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        results.append(
            [*batched, *torch.autograd.grad(sum(g.square().sum() for g in first), leaves)]
        )
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < (1e-5 if layer.dtype == torch.float32 else 2e-2)


@each_kernel
@pytest.mark.parametrize("uses", [1, 2])
def test_a_gradient_is_written_to_its_place(kernel, uses):
    layer, function, x, weight, bias, grad = problem(
        kernel, "1x1", (1, 16, 3, 3), 16, small_integers
    )
    expected = with_gradients(function, x, weight, bias, grad)[2]
    weight, place = weight.float().requires_grad_(), torch.empty_like(weight, dtype=torch.bfloat16)
    weight.grad_dtype = None
    places = [place, None][:uses]
    y = sum(convolution.apply(layer, x.to(layer.dtype), weight, None, to) for to in places)
    (found,) = torch.autograd.grad(y, weight, grad.to(y.dtype))
    assert torch.equal(found.double(), uses * expected)
    assert uses > 1 or found.data_ptr() == place.data_ptr()


@pytest.mark.parametrize("taps", [1, 3])
def test_the_fused_convolution_and_its_gradients(taps):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 32, 7, 12), torch.randn(48, 32, taps, taps)
    grad, results = torch.randn(2, 48, 7, 12), []
    for dtype in (torch.float32, torch.float64):
        a, w = (tensor.to(dtype).requires_grad_() for tensor in (x.clone(), weight.clone()))
        if dtype == torch.float32:
            y = dk.group_norm(a, 4, silu=True, conv_weight=w)
            with torch.no_grad():
                assert torch.equal(dk.group_norm(a, 4, silu=True, conv_weight=w), y)
        else:
            y = F.conv2d(F.silu(F.group_norm(a, 4)), w, padding="same")
        first = torch.autograd.grad(y, (a, w), grad.to(dtype), retain_graph=True)
        again = torch.autograd.grad(y, a, grad.to(dtype), create_graph=True)[0]
        results.append([y, *first, *torch.autograd.grad(again.square().sum(), w)])
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < 1e-5
