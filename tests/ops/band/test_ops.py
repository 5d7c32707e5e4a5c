"""Values of every op on every kernel, against dense matrices."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dense
import dvdp_kernels as dk
from dense import CALLS, MAIN_CALLS, assert_matches, operands, to_dense

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


def cropped(x):
    return torch.nn.functional.pad(x, (1, 2, 1, 1), value=torch.nan)[..., 1:-1, 1:-2]


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": channels_last,
    "transposed": lambda x: x.mT.contiguous().mT,
    "reversed": lambda x: (
        x.permute(*range(x.dim())[::-1]).contiguous().permute(*range(x.dim())[::-1])
    ),
    "cropped": cropped,
    "cropped_channels_last": lambda x: channels_last(torch.cat([x, x], -1))[..., : x.shape[-1]],
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded_batch": lambda x: x[:1].expand(x.shape),
    "expanded_row": lambda x: x[..., :1].expand(x.shape),
    "negated_view": lambda x: torch._neg_view(-x),
}


def check(call, x, y, h, gains, z):
    """With given noise and with a key."""
    inputs = to_dense([x, y, h, gains])
    assert_matches(call.run(x, y, h, gains, noise=z), call.expect(*inputs, to_dense(z)))
    results = call.run(x, y, h, gains, key=dk.noise_key(5, device=x.device))
    if z.shape[-1] % 2 == 0 == z.shape[-2] % 2:
        z = dense.noise(z.shape, 5)
    assert_matches(results, call.expect(*inputs, z), fresh_noise=True)
    return results


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values(kernel_device, name, dtype):
    call = CALLS[name]
    results = check(call, *operands(call, dtype=dtype, device=kernel_device))
    assert all(result.dtype == dtype and result.is_contiguous() for result in results)


@pytest.mark.parametrize("name", [*MAIN_CALLS, "q_sample2", "down2"])
@pytest.mark.parametrize(
    ("channels", "dtype"),
    [(3, torch.float32), (3, torch.bfloat16), (4, torch.bfloat16), (19, torch.float16)],
    ids=str,
)
def test_channels_last_stays_channels_last(kernel_device, name, channels, dtype):
    call = CALLS[name]
    x, y, h, gains, z = operands(call, (2, channels), 2, 6, dtype, kernel_device)
    x, y, h, z = map(channels_last, (x, y, h, z))
    for result in check(call, x, y, h, gains, z):
        assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_are_honoured(kernel_device, layout):
    for name in ("solver", "q_target", "up_noise"):
        call = CALLS[name]
        x, y, h, gains, z = operands(call, device=kernel_device)
        check(call, LAYOUTS[layout](x), y, channels_last(h), gains, LAYOUTS[layout](z))


@pytest.mark.parametrize("width", [2, 6, 10, 34, 70])
def test_widths_that_fill_no_vector(kernel_device, width):
    call = CALLS["reverse_noise"]
    x, y, h, gains, z = operands(call, (3, 1), 3, width // 2, device=kernel_device)
    check(call, channels_last(x), y, h, gains, z)


@pytest.mark.parametrize("name", MAIN_CALLS)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_samples_of_several_ragged_tiles(kernel_device, name, layout):
    x, y, h, gains, z = operands(CALLS[name], (3, 4), 7, 20, device=kernel_device)
    x, y, h, z = map(LAYOUTS[layout], (x, y, h, z))
    check(CALLS[name], x, y, h, gains, z)


@pytest.mark.parametrize("leading", [(3,), (2, 3, 2), (2, 2, 1, 3)], ids=str)
def test_leading_dimensions(kernel_device, leading):
    call = CALLS["reverse_noise"]
    x, y, h, gains, z = operands(call, leading, device=kernel_device)
    check(call, x, LAYOUTS["reversed"](y), h, gains, z)
    if len(leading) == 3:
        [result] = check(call, channels_last(x), y, h, gains, z)
        assert result.is_contiguous(memory_format=torch.channels_last_3d)


def test_a_lone_image_is_one_sample(kernel_device):
    x, key = torch.randn(4, 6, device=kernel_device), dk.noise_key(3)
    expected = dense.scale((0.5, 2.0), to_dense(x)) + dense.noise((1, 4, 6), 3)[0]
    assert_matches([dk.subspace_update(x, (0.5, 2), (1, 1), key=key)], [expected])


def test_gains_of_any_stride_dtype_and_kind(kernel_device):
    x = torch.randn(3, 2, 4, 4, device=kernel_device)
    table = torch.randn(3, 5, device=kernel_device)
    for gain in [
        (table[:, 1], table[:, 3]),
        (table.double()[:, 0], table.bfloat16()[0, 0]),
        [table[0, 0].expand(3), torch.tensor(0.5)],
        (2, torch.arange(3, device=kernel_device)),
    ]:
        assert_matches([dk.subspace_update(x, gain)], [dense.scale(to_dense(gain), to_dense(x))])


@pytest.mark.parametrize("model_dtype", DTYPES[1:], ids=str)
def test_mixed_dtypes_promote(kernel_device, model_dtype):
    call = CALLS["solver"]
    x, y, h, gains, z = operands(call, device=kernel_device)
    out, _ = check(call, x, y.to(model_dtype), h, gains, z)
    assert out.dtype == torch.promote_types(torch.float32, model_dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_rounds_as_in_torch(kernel_device, dtype, request):
    if "triton" in request.node.name and kernel_device == "cpu":
        pytest.skip("the interpreter does not round to nearest")
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(2, 128, 256).to(kernel_device)
    expected = (x.float() * 1.25).to(dtype).repeat_interleave(2, -1).repeat_interleave(2, -2)
    finite = (x.float() * 2.5).isfinite().repeat_interleave(2, -1).repeat_interleave(2, -2)
    actual = dk.upsample(x, 2.5)
    torch.testing.assert_close(actual[finite], expected[finite], rtol=0, atol=0)
    assert torch.equal(actual.isnan(), expected.isnan())


def test_clipping_keeps_nan(kernel_device):
    x = torch.full((1, 1, 2, 8), torch.nan, device=kernel_device)
    one = (1.0, 1.0)
    assert dk.solver_step(x, x, (one, one), one, one, clip=1, keep_signal=True)[1].isnan().all()


@pytest.mark.parametrize("shape", [(65536, 1, 2, 2), (1, 65536, 2, 2)], ids=str)
def test_more_samples_or_planes_than_a_grid_axis_holds(backend_device, shape):
    x, key = torch.randn(shape, device=backend_device), dk.noise_key(1)
    gain = (torch.rand(shape[0], device=backend_device), 0.5)
    actual = dk.subspace_update(x, gain, gain, key=key)
    with dk.use_backend("reference"):
        assert_matches([actual], [dk.subspace_update(x, gain, gain, key=key)])


@pytest.mark.parametrize("name", MAIN_CALLS)
@pytest.mark.parametrize("sizes", [((0, 3), 2, 2), ((2, 0), 2, 2), ((2, 3), 0, 2)], ids=str)
def test_empty_in_empty_out(backend_device, name, sizes):
    x_shape, out_shape = CALLS[name].shapes(*sizes)
    x = torch.empty(x_shape, device=backend_device, requires_grad=True)
    y = torch.empty(out_shape, device=backend_device)
    results = CALLS[name].run(x, y, y, [(0.5, 1.0)] * 6)
    assert all(result.shape == out_shape for result in results)
    results[0].sum().backward()
    assert x.grad.shape == x_shape


@pytest.mark.parametrize("name", [*MAIN_CALLS, "q_sample2", "down2"])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize(
    "kernel_device", ["cuda_on_host", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_the_wide_cuda_tiles_of_large_calls(kernel_device, name, dtype):
    x, y, h, gains, _ = operands(CALLS[name], (3, 3), 165, 360, dtype, kernel_device)
    actual = CALLS[name].run(x, y, h, gains, key=dk.noise_key(3))
    with dk.use_backend("reference"):
        assert_matches(actual, CALLS[name].run(x, y, h, gains, key=dk.noise_key(3)))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("name", MAIN_CALLS)
def test_threads_do_not_change_the_result(name, layout):
    call, key, threads = CALLS[name], dk.noise_key(2), torch.get_num_threads()
    x, y, h, gains, _ = operands(call, (5, 3), 37, 61)
    x = LAYOUTS[layout](x)
    try:
        torch.set_num_threads(1)
        alone = call.run(x, y, h, gains, key=key)
        torch.set_num_threads(3)
        assert all(map(torch.equal, call.run(x, y, h, gains, key=key), alone))
    finally:
        torch.set_num_threads(threads)
    with dk.use_backend("reference"):
        assert_matches(alone, call.run(x, y, h, gains, key=key))


@pytest.mark.large
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_offsets_beyond_32_bits(backend_device, layout, request):
    if backend_device == "cpu" and not request.node.name.endswith("[cpu-torch.contiguous_format]"):
        pytest.skip("too slow here; test_strides_beyond_32_bits covers it")
    x = torch.empty(
        10923, 3, 256, 256, dtype=torch.bfloat16, device=backend_device, memory_format=layout
    )
    x[-1].normal_()
    last = dk.subspace_update(x, (0.5, 2.0), (1.0, 0.5), key=dk.noise_key(0))[-1:]
    alone = dk.subspace_update(x[-1:], (0.5, 2.0), (1.0, 0.5), key=dk.noise_key(0, first=10922))
    assert_matches([last], [alone])
    assert_matches([dk.downsample(x)[-1:]], [dk.downsample(x[-1:])])


@pytest.mark.large
def test_strides_beyond_32_bits(kernel_device):
    # Pages that are never touched take no memory.
    storage = torch.empty(2**31 + 1024, dtype=torch.bfloat16, device=kernel_device)
    x = storage.as_strided((3, 2, 4, 16), (2**30 + 16, 64, 16, 1)).normal_()
    assert_matches([dk.subspace_update(x, (0.5, 2.0))], [dense.scale((0.5, 2.0), to_dense(x))])


@pytest.mark.parametrize("name", MAIN_CALLS)
def test_inputs_are_untouched(backend_device, name):
    x, y, h, gains, _ = operands(CALLS[name], device=backend_device)
    key = dk.noise_key(0, device=backend_device)
    before = [tensor.clone() for tensor in (x, y, h, key)]
    first = CALLS[name].run(x, y, h, gains, key=key)
    assert all(map(torch.equal, first, CALLS[name].run(x, y, h, gains, key=key)))
    assert all(map(torch.equal, (x, y, h, key), before))


def test_levels_may_be_a_numpy_integer():
    x = torch.randn(3, 40, 8)
    assert_matches([dk.downsample(x, np.int64(3))], [dense.down(x.double(), 3)])


def test_downsample_by_no_levels_copies():
    x = torch.randn(2, 3, 5)
    assert torch.equal(dk.downsample(x, 0), x)
    assert dk.downsample(x, 0).data_ptr() != x.data_ptr()


def test_any_shape_stride_dtype_and_gain_matches_the_reference(kernel_device, request):
    # Triton compiles each new shape, or interprets it.
    examples = 25 if "triton" in request.node.name else 300

    @settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        name=st.sampled_from(sorted(CALLS)),
        leading=st.one_of(
            st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 4, 5, 8, 16, 17, 35])),
            st.lists(st.integers(1, 3), max_size=4).map(tuple),
        ),
        rows=st.integers(1, 3),
        columns=st.sampled_from([1, 2, 3, 4, 5, 8, 11, 16, 20, 33]),
        dtypes=st.one_of(*[st.just([d] * 4) for d in DTYPES], st.permutations(DTYPES[:3] * 2)),
        layouts=st.one_of(
            *[st.just([layout] * 4) for layout in ("contiguous", "channels_last")],
            st.lists(st.sampled_from(sorted(LAYOUTS)), min_size=4, max_size=4),
        ),
        numbers=st.none() | st.lists(st.floats(-1, 1), min_size=12, max_size=12),
        source=st.sampled_from(["noise", "key", "keys"]),
        seed=st.integers(0, 2**63 - 1),
    )
    def compare(name, leading, rows, columns, dtypes, layouts, numbers, source, seed):
        call = CALLS[name]
        x, y, h, gains, z = operands(call, leading, rows, columns, device=kernel_device)
        x, y, h, z = (
            LAYOUTS[layout](image.to(dtype))
            for image, layout, dtype in zip((x, y, h, z), layouts, dtypes, strict=False)
        )
        if numbers:
            gains = list(zip(numbers[::2], numbers[1::2], strict=True))
        seeds = [seed + sample for sample in range(leading[0] if leading else 1)]
        key = dk.noise_key(seeds if source == "keys" else seed)
        drawn = {"noise": z} if source == "noise" else {"key": key}
        actual = call.run(x, y, h, gains, **drawn)
        with dk.use_backend("reference"):
            expected = call.run(x, y, h, gains, **drawn)
        assert [(t.dtype, t.stride()) for t in actual] == [(t.dtype, t.stride()) for t in expected]
        assert_matches(actual, expected, fresh_noise=source != "noise")

    compare()
