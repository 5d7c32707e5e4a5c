"""Derivatives of the band ops, against finite differences and the dense matrices' own."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

import dense
import dvdp_kernels as dk
from dense import CALLS, MAIN_CALLS, assert_matches, operands, to_dense
from dvdp_kernels.ops.band import dispatch

# One block per sample: finite differences cost a call for each element.
SMALL = {"leading": (2, 1), "rows": 1, "columns": 1, "dtype": torch.float64}


def differentiable(name, source, device="cpu", **sizes):
    """The op and its dense twin as functions of (x, y, history, gain table, noise), and inputs."""
    call = CALLS[name]
    x, y, h, _, z = operands(call, device=device, **sizes)
    table = torch.rand(6, 2, len(x), generator=torch.Generator().manual_seed(1)).to(x) - 0.5
    key = dk.noise_key(5, device=device)
    drawn = dense.noise(z.shape, 5) if source == "key" and call.out_side == 2 else None

    def gains(table):
        return [(a, b[0]) for a, b in table]

    def ours(x, y, h, table, z):
        return call.run(x, y, h, gains(table), **{source: key if source == "key" else z})

    def theirs(x, y, h, table, z):
        return call.expect(x, y, h, gains(table), z if drawn is None else drawn)

    return ours, theirs, (x, y, h, table, z)


def loss_of(function):
    return lambda *inputs: sum((result * 0.5).sin().sum() for result in function(*inputs))


def gradients(function, inputs, order=1):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    loss = loss_of(function)(*inputs)
    for _ in range(order):
        grads = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        loss = sum(grad.square().sum() for grad in grads)
    return grads


def assert_close(actual, expected):
    # Drawn noise is float32 in every dtype.
    torch.testing.assert_close(to_dense(actual), to_dense(expected), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", CALLS)
def test_gradients_match_the_matrices(backend_device, name):
    for source in ("noise", "key"):
        ours, theirs, inputs = differentiable(name, source, backend_device, dtype=torch.float64)
        assert_close(gradients(ours, inputs), gradients(theirs, to_dense(inputs)))


@pytest.mark.parametrize("name", MAIN_CALLS)
def test_gradcheck(backend_device, name):
    ours, _, inputs = differentiable(name, "noise", backend_device, **SMALL)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(ours, inputs, fast_mode=True)


@pytest.mark.parametrize("name", MAIN_CALLS)
@pytest.mark.parametrize("source", ["noise", "key"])
def test_second_order_forward_mode_and_batched_gradcheck(native_device, name, source):
    ours, theirs, inputs = differentiable(name, source, native_device, **SMALL)
    assert_close(gradients(ours, inputs, 2), gradients(theirs, to_dense(inputs), 2))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(
        ours, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(ours, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", MAIN_CALLS)
@pytest.mark.parametrize("source", ["noise", "key"])
def test_torch_func(native_device, name, source):
    ours, theirs, inputs = differentiable(name, source, native_device, **SMALL)

    def transformed(function, inputs):
        inputs, loss = tuple(inputs), loss_of(function)
        stacked = [torch.stack([tensor, tensor * 0.5, -tensor]) for tensor in inputs]
        return [
            torch.func.grad(loss, tuple(range(5)))(*inputs),
            torch.func.jvp(function, inputs, tuple(tensor.cos() for tensor in inputs))[1],
            torch.func.vmap(function)(*stacked),
            torch.func.vmap(torch.func.grad(loss), (0, *[None] * 4))(stacked[0], *inputs[1:]),
            torch.func.jacfwd(torch.func.jacfwd(loss, 3), 0)(*inputs),
        ]

    assert_close(transformed(ours, inputs), transformed(theirs, to_dense(inputs)))


FUSED = [name for name in CALLS if name.startswith(("solver", "q_"))]


def image_gradients(function, inputs, wanted=(0, 1, 2, 4), order=1):
    """With fixed gains, and by the kernels at the first order."""
    inputs = [t.detach().requires_grad_(i in wanted) for i, t in enumerate(inputs)]
    images, loss = [inputs[i] for i in wanted], loss_of(function)(*inputs)
    for _ in range(order):
        grads = torch.autograd.grad(loss, images, create_graph=order > 1, materialize_grads=True)
        loss = sum(grad.square().sum() for grad in grads)
    return grads


@pytest.mark.parametrize("name", FUSED)
def test_the_fused_adjoint_matches_the_matrices(kernel_device, name):
    cases = [
        (3, 4, False, (0, 1, 2, 4)),
        (3, 5, True, (0,)),
        (4, 2, True, (0, 1)),
        (19, 1, True, (0,)),
    ]
    for channels, columns, channels_last, wanted in cases:
        sizes = {"leading": (2, channels), "rows": 2, "columns": columns, "dtype": torch.float32}
        ours, theirs, inputs = differentiable(name, "key", kernel_device, **sizes)
        if 4 in wanted and name.startswith(("solver", "q_target")):
            ours, theirs, inputs = differentiable(name, "noise", kernel_device, **sizes)
        if channels_last:
            inputs = [
                t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in inputs
            ]
        expected = image_gradients(theirs, to_dense(inputs), wanted)
        assert_close(image_gradients(ours, inputs, wanted), expected)


@pytest.mark.parametrize("name", ["solver", "q_target"])
def test_the_fused_adjoint_differentiates_again_and_batches(native_device, name):
    ours, theirs, inputs = differentiable(name, "noise", native_device, **SMALL)
    expected = image_gradients(theirs, to_dense(inputs), order=2)
    assert_close(image_gradients(ours, inputs, order=2), expected)
    x, y, h, table, z = inputs
    images = [image.requires_grad_() for image in (x, y, h, z)]
    assert torch.autograd.gradcheck(
        lambda x, y, h, z: ours(x, y, h, table, z), images, check_batched_grad=True, fast_mode=True
    )


@pytest.mark.parametrize("name", ["solver", "q_sample2", "q_target"])
def test_backward_is_one_launch_with_no_torch_op(name, monkeypatch):
    x, y, h, _, _ = operands(CALLS[name], (2, 3), 2, 2, torch.float32)
    inputs = [x.requires_grad_(), y.bfloat16().requires_grad_(), h.requires_grad_()]
    results = CALLS[name].run(*inputs, [(0.5, 0.25)] * 6, key=dk.noise_key(0))
    results = [result for result in results if result.requires_grad]
    upstream = [torch.ones_like(result) for result in results]
    run = partial(torch.autograd.grad, results, inputs, upstream, True, allow_unused=True)
    run()
    launches = []
    for signature, runner in list(dispatch._runners.items()):
        counted = lambda *arguments, runner=runner: launches.append(1) or runner(*arguments)  # noqa: E731
        monkeypatch.setitem(dispatch._runners, signature, counted)
    with torch.profiler.profile() as profile:
        run()
    assert len(launches) == 1
    assert not [event.name for event in profile.events() if event.name.startswith("aten::")]


def test_a_gain_that_changes_before_backward_is_noticed():
    x, gain = torch.randn(2, 4, 4, requires_grad=True), torch.ones(2)
    out, _ = dk.q_sample(x, 1, (gain, 1.0), (0.5, 0.5))
    gain += 1
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_vmap_over_keys_and_its_randomness_flag(native_device):
    x = torch.zeros(2, 4, 4, device=native_device)
    keys = dk.noise_key([1, 2, 3], device=native_device)

    def noisy(x, key=None):
        return dk.subspace_update(x, (1.0, 1.0), (1.0, 1.0), key=key)

    expected = torch.stack([dense.noise(x.shape, seed) for seed in (1, 2, 3)])
    assert_matches([torch.func.vmap(noisy, (None, 0))(x, keys)], [expected])
    different = torch.func.vmap(noisy, randomness="different")(x)
    assert not torch.equal(different[0], different[1])
    assert torch.equal(*torch.func.vmap(noisy, randomness="same")(x))


def test_dual_tensors():
    x, tangent = torch.randn(2, 2, 3, 4, 4)
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(dk.downsample(forward_ad.make_dual(x, tangent)))
    assert_matches(result, [dense.down(x.double()), dense.down(tangent.double())])


def test_gradient_with_stride_zero(kernel_device):
    x = torch.randn(2, 3, 8, 8, device=kernel_device, requires_grad=True)
    dk.downsample(x).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 0.5))


def test_backward_twice_and_in_each_operands_dtype(kernel_device):
    x = torch.randn(2, 3, 4, 8, device=kernel_device, requires_grad=True)
    y = torch.randn_like(x, dtype=torch.bfloat16, requires_grad=True)
    upstream = torch.randn_like(x)
    out = dk.reverse_step(x, y, (0.5, 2.0), (-1.0, 0.25), (1.0, 1.0))
    expected = [dense.scale(gain, to_dense(upstream)) for gain in ((0.5, 2.0), (-1.0, 0.25))]
    for _ in range(2):
        grads = torch.autograd.grad(out, (x, y), upstream, retain_graph=True)
        assert [grad.dtype for grad in grads] == [torch.float32, torch.bfloat16]
        assert_matches(grads, expected)


def test_images_are_not_kept_for_fixed_gains():
    saved = []
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        _, z = dk.q_sample(x, 1, (torch.rand(2), 1.0), (0.5, 0.5))
    assert [tensor.shape for tensor in saved] == [(2,)]
    assert not z.requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_redraws_the_same_noise(native_device, reentrant):
    def block(x):
        return dk.subspace_update(x, (1.0, 1.0), (1.0, 1.0)).square()

    x = torch.zeros(2, 4, 4, device=native_device, requires_grad=True)
    out = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=reentrant)
    out.sum().backward()
    torch.testing.assert_close(x.grad.square(), 4 * out)
