"""Checks the installed kernels against the reference."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .ops import adamw, attention, band, convolution, fused_conv
from .ops.band.noise import noise_key
from .ops.convolution.reference import convolve
from .ops.fused_conv.reference import moments_of
from .ops.group_norm import group_norm
from .runtime import backends
from .runtime.backends import BackendUnavailable, use_backend

# Rounding, with room in float32 for the GPU's faster logarithm and sine in the noise.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 3e-2}


class Check(NamedTuple):
    """`run` returns a difference. It raises `BackendUnavailable` if no kernel is meant to run."""

    name: str
    run: Callable[[], float]
    tolerance: float = _TOLERANCES[torch.float32]


def check_backend(name: str) -> float:
    """The largest difference from the reference over the band ops, on float32 values near 1."""
    device = (backends.device_types(name) or ("cpu",))[0]
    with use_backend("reference"):
        expected = _band_ops(device)
    with use_backend(name):
        actual = _band_ops(device)
    return float((actual - expected).abs().max())


def kernel_checks(device: torch.device) -> Iterator[Check]:
    """One check for each op family that has kernels for the CPU, or for `device`."""
    for name in backends.BACKENDS:
        yield Check(f"band ops, {name}", partial(_check_band_ops, name))
    for place in dict.fromkeys((torch.device("cpu"), device)):
        name = "cpu" if place.type == "cpu" else "triton"
        for family, results in (("group_norm", _group_norm), ("adamw", _adamw)):
            yield Check(f"{family}, {name}", partial(_check_family, name, partial(results, place)))
    for dtype, tolerance in _TOLERANCES.items():
        kind = str(dtype).removeprefix("torch.")
        for family, check in (("convolution", _check_convolution), ("attention", _check_attention)):
            yield Check(f"{family}, cpu, {kind}", partial(check, dtype), tolerance)
    run = partial(_check_fused_conv, device)
    yield Check("fused convolution, cuda", run, _TOLERANCES[torch.bfloat16])


def _random(device: torch.device | str) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


def _difference(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The largest, in units of its tensor's largest value. A NaN stays one."""
    pairs = zip(actual, expected, strict=True)
    shares = [((a.double() - e).abs().max() / e.abs().max()).detach() for a, e in pairs]
    return float(torch.stack(shares).max())


def _check_band_ops(name: str) -> float:
    if name == "cpu":  # Every installation has it.
        backends.load_extension("_cpu")
    return check_backend(name)


def _check_family(name: str, results: Callable[[], list[Tensor]]) -> float:
    with use_backend("reference"):
        expected = results()
    try:
        with use_backend(name):
            return _difference(results(), expected)
    except BackendUnavailable as error:
        raise ImportError(str(error)) from error  # The device is there, so its kernels should be.


@torch.enable_grad()
def _band_ops(device: str) -> Tensor:
    images = _random(device)(2, 2, 3, 8, 32)
    key, gain = noise_key(0, device=device), (0.5, torch.tensor([0.25, 0.75], device=device))
    results: list[Tensor] = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        x, y = (image.contiguous(memory_format=memory_format) for image in images)
        results += [
            band.subspace_update(x, gain, gain, key=key),
            band.reverse_step(x, y, gain, gain, gain, key=key),
            band.solver_step(x, y, (gain, gain), gain, gain, clip=1.0)[0],
            *band.q_sample(x, 1, gain, gain, key=key),
            band.downsample(x),
            band.upsample(x, 1.0, 0.5, key=key),
        ]
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        steps = band.solver_step(x, y, (gain, gain), gain, gain, clip=1.0, keep_signal=True)
        results += torch.autograd.grad(steps, (x, y), tuple(images))  # type: ignore[arg-type]
        noisy = band.q_sample(x, 1, gain, gain, key=key)[0]
        results += torch.autograd.grad(noisy, x, noisy.detach())
    return torch.cat([result.flatten() for result in results])


def _group_norm(device: torch.device) -> list[Tensor]:
    formats = (torch.contiguous_format, torch.channels_last)
    return [result for layout in formats for result in _group_norm_in(layout, device)]


def _group_norm_in(layout: torch.memory_format, device: torch.device) -> list[Tensor]:
    random, seed = _random(device), torch.tensor(7, device=device)
    shapes = {"residual": (2, 16, 6, 6), "skip": (2, 16, 6, 6), "weight": (32,), "scale": (2, 32)}
    x = random(2, 16, 6, 6).contiguous(memory_format=layout).requires_grad_()
    more = {name: random(*shape).requires_grad_() for name, shape in shapes.items()}
    y = group_norm(x, 4, silu=True, dropout=0.25, dropout_seed=seed, **more)  # type: ignore[arg-type]
    return [y, *torch.autograd.grad(y, [x, *more.values()], random(*y.shape))]


def _adamw(device: torch.device) -> list[Tensor]:
    weights, mean, deviation, ema, gradient = _random(device)(5, 2 * adamw.ROW)
    state = adamw.State(weights, mean, deviation.square(), ema)
    gradients = [gradient[: adamw.ROW].bfloat16(), gradient[adamw.ROW :]]
    norm = adamw.norm(gradients)
    scalars = (torch.tensor(value, device=device) for value in (3, 2.0, 0.25, False))
    adamw.update(state, gradients, adamw.Step(0.1, (0.9, 0.99), 0.1, *scalars))
    return [norm, *state]


def _need_matrix_kernels(dtype: torch.dtype) -> None:
    backends.load_extension("_cpu")
    if convolution.kernel_for(dtype) is None:
        raise BackendUnavailable("this processor uses torch's")


def _check_convolution(dtype: torch.dtype) -> float:
    _need_matrix_kernels(dtype)
    random, actual, expected = _random("cpu"), [], []
    for scheme in convolution.Scheme:
        side = 1 if scheme is convolution.Scheme.POINTWISE else 3
        x = random(2, 16, 6, 6).to(dtype).requires_grad_()
        weight = random(32, 16, side, side).requires_grad_()
        layer = convolution.layer_for(weight, dtype, scheme)
        assert layer is not None
        ours, theirs = convolution.apply(layer, x, weight), convolve(x.float(), weight, scheme)
        grad = random(*ours.shape).to(dtype)
        actual += [ours, *torch.autograd.grad(ours, (x, weight), grad)]
        expected += [theirs, *torch.autograd.grad(theirs, (x, weight), grad.float())]
    return _difference(actual, expected)


def _check_attention(dtype: torch.dtype) -> float:
    _need_matrix_kernels(dtype)
    qkv = _random("cpu")(2, 32, 3, 2, 16).to(dtype)
    mixed = torch.nn.functional.scaled_dot_product_attention(*qkv.float().permute(2, 0, 3, 1, 4))
    return _difference([attention.attend(qkv)], [mixed.transpose(1, 2).flatten(2)])


def _check_fused_conv(device: torch.device) -> float:
    if reason := fused_conv.dispatch.why_not(device):
        raise BackendUnavailable(reason)

    def results() -> list[Tensor]:
        random, found = _random(device), []

        def image(*shape: int) -> Tensor:
            return random(*shape).to(torch.bfloat16, memory_format=torch.channels_last)

        # Blocks share the tiles of the first size, and each has several of the second.
        for samples, side in ((1, 4), (40, 32)):
            x = image(samples, 128, side, side)
            norm = fused_conv.Norm((moments_of(x),), 32, 1e-5, random(128), random(128), silu=True)
            moments = torch.zeros_like(norm.moments[0])
            call = fused_conv.Call((x,), image(128, 128, 3, 3), random(128), norm=norm)
            found += [fused_conv.convolve(call._replace(residual=x, moments=moments)), moments]
        return found

    return _check_family("auto", results)
