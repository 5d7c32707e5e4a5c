"""Bad arguments raise an error that names them, and never reach a kernel."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dvdp_kernels as dk

X, G = torch.zeros(2, 3, 4, 4), (0.5, 1.0)
KEY = dk.noise_key(0)
HUGE = torch.zeros(()).expand(2**13, 2**10, 2**10)

BAD_CALLS = {
    "width of x must be multiples of 2, not 4×3": lambda: dk.subspace_update(X[..., :3], G),
    "x0 must be multiples of 8": lambda: dk.q_sample(X, 2, G, G),
    "x must be multiples of 8": lambda: dk.downsample(X, 3),
    "x must be float32": lambda: dk.upsample(X.long()),
    "x must be a tensor": lambda: dk.subspace_update(X.numpy(), G, G),
    "x must be a dense": lambda: dk.downsample(X.to_sparse()),
    "x must have shape": lambda: dk.upsample(X.flatten()),
    "x is too large": lambda: dk.downsample(HUGE),
    "model_out has shape": lambda: dk.reverse_step(X, X[:1], G, G),
    "model_out must be float32": lambda: dk.reverse_step(X, X.cfloat(), G, G),
    "model_out is on meta": lambda: dk.reverse_step(X, X.to("meta"), G, G),
    "needs both model_out and out_gain": lambda: dk.reverse_step(X, None, G, G),
    "needs both x and gain": lambda: dk.subspace_update(X, None),
    "needs both history and": lambda: dk.solver_step(X, X, (G, G), G, G, history=X),
    "needs both estimate": lambda: dk.solver_step(X, X, (G, None), G, G),
    "needs noise_gain": lambda: dk.q_sample(X, 0, G, None),
    "estimate must be two gains": lambda: dk.solver_step(X, X, 1.0, G, G),
    "clip must be": lambda: dk.solver_step(X, X, (G, G), G, G, clip=-1.0),
    "noise has shape": lambda: dk.upsample(X, 1.0, 1.0, noise=X),
    "noise or key, not both": lambda: dk.subspace_update(X, G, G, noise=X, key=KEY),
    "key must be an int64": lambda: dk.subspace_update(X, G, G, key=3),
    "key has shape": lambda: dk.subspace_update(X, G, G, key=dk.noise_key([1, 2, 3])),
    "gain must be a pair": lambda: dk.subspace_update(X, torch.ones(2)),
    "x_gain must be a pair": lambda: dk.reverse_step(X, X, (1.0, 2.0, 3.0), G),
    "gain must hold numbers": lambda: dk.subspace_update(X, ("1", 1.0)),
    "noise_std has shape": lambda: dk.upsample(X, 1.0, torch.ones(3)),
    "noise_gain has shape": lambda: dk.subspace_update(X, G, (torch.ones(2, 1, 1, 1), 1.0)),
    "levels must be from 0": lambda: dk.downsample(X, -1),
    "levels must be an int": lambda: dk.q_sample(X, 0.5, G, G),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_errors_name_the_argument(message):
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=message):
            BAD_CALLS[message]()


def test_freed_storage_is_an_error(backend_device, request):
    if "reference" in request.node.name:
        pytest.skip("torch's own ops decide")
    x = torch.zeros(2, 3, 4, 4, device=backend_device)
    views = [x, x[1:]]
    x.untyped_storage().resize_(0)
    for view in views:
        with pytest.raises((ValueError, RuntimeError), match="storage"):
            dk.downsample(view)


SHAPES = st.sampled_from([(2, 1, 4, 4), (2, 1, 8, 8), (2, 1, 2, 2), (1, 4, 4), (3,), (0, 4, 4)])
IMAGES = st.builds(torch.ones, SHAPES, dtype=st.sampled_from([torch.float32] * 4 + [torch.int8]))


@settings(max_examples=1500, deadline=None, derandomize=True)
@given(
    op=st.sampled_from(
        ["subspace_update", "solver_step", "q_sample", "upsample", "downsample", ""]
    ),
    levels=st.sampled_from([0, 0, 0, 1, 1, -1, 64]),
    results=st.sampled_from([1, 1, 2, 0]),
    x=IMAGES,
    others=st.lists(st.none() | st.none() | IMAGES, min_size=3, max_size=3),
    key=st.none() | st.sampled_from([KEY, KEY[:1], KEY.expand(2, 2), KEY.float()]),
    slots=st.sampled_from([1, 9, 17, 51, 57, 127]) | st.integers(-1, 128),
    gain_shape=st.sampled_from([(), (), (2,), (1,), (2, 2)]),
)
def test_any_direct_call_of_the_op_raises_or_is_right(
    op, levels, results, x, others, key, slots, gain_shape
):
    arguments = (
        op,
        levels,
        results,
        x,
        *others,
        key,
        torch.ones(2 * slots.bit_count(), *gain_shape),
        slots,
    )
    outcomes = []
    for backend in ("cpu", "reference"):
        with dk.use_backend(backend), contextlib.suppress(TypeError, ValueError):
            outcomes.append(torch.ops.dvdp_kernels.band_sum(*arguments))
    if outcomes:
        torch.testing.assert_close(*outcomes)
