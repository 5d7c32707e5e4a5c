"""The fused convolution against torch's own layers in float64, and its plan against them too."""

import importlib.util
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import hopper_on_host
from dvdp_kernels.ops import fused_conv
from dvdp_kernels.ops.fused_conv import Call, Norm, Resampling, dispatch, plan
from dvdp_kernels.ops.fused_conv import cuda as hopper
from dvdp_kernels.ops.fused_conv.reference import moments_of
from dvdp_kernels.ops.group_norm.reference import evaluate
from offline_compiler import cuobjdump

HOPPER = pytest.param("cuda", marks=pytest.mark.gpu)
# Inputs, outputs, the kernel's side, and what else a call has.
LAYERS = {
    "plain": ((64,), 128, 3, {}),
    "stem": ((8,), 24, 3, {}),
    "head": ((72,), 4, 3, {"groups": 2}),
    "skip": ((256, 128), 128, 3, {"groups": 32}),
    "residual": ((192,), 192, 3, {"groups": 4, "modulated": True, "residual": True}),
    "shortcut": ((256,), 256, 3, {"groups": 32, "modulated": True, "bypass": (200, 136)}),
    "qkv": ((512,), 384, 1, {"groups": 32, "silu": False}),
    "down": ((136,), 136, 3, {"resampling": Resampling.REDUCE}),
    "up": ((256,), 200, 4, {"resampling": Resampling.ENLARGE}),
}


@pytest.fixture(params=["cpu", HOPPER])
def device(request):
    if request.param == "cuda" and (reason := dispatch.why_not(torch.device("cuda", 0))):
        pytest.skip(reason)
    return request.param


def a_call(samples, sides, inputs, outputs, side, more, dtype=torch.bfloat16, device="cpu"):
    """`sides` are those of the smaller of input and output."""
    resampling, random = (
        more.get("resampling", Resampling.NONE),
        partial(torch.randn, device=device),
    )

    def image(*shape, spread=1.0):
        return (random(shape) * spread).to(dtype).contiguous(memory_format=torch.channels_last)

    size, channels = [s * resampling.value[0] for s in sides], sum(inputs)
    images = tuple(image(samples, count, *size) + 0.5 for count in inputs)
    weight = image(outputs, channels, side, side, spread=channels**-0.5 / side)
    moments = torch.zeros(samples, outputs // 4, 2, dtype=torch.float64, device=device)
    call = Call(images, weight, random(outputs), resampling, moments=moments)
    if "groups" in more:
        tables = [None] * 2
        if "modulated" in more:
            tables = random(samples, channels + 3)[:, 3:], random(channels).expand(samples, -1)
        vectors, found = random(2, channels), tuple(map(moments_of, images))
        norm = Norm(found, more["groups"], 1e-3, *vectors, *tables, more.get("silu", True))
        call = call._replace(norm=norm)
    if passed := more.get("bypass"):
        call = call._replace(
            bypass=tuple(image(samples, count, *size) for count in passed),
            bypass_weight=image(outputs, sum(passed), 1, 1, spread=sum(passed) ** -0.5),
        )
    return call._replace(residual=image(*call.shape)) if "residual" in more else call


def by_torch(call):
    x, weight, bias = torch.cat(call.inputs, 1).double(), call.weight.double(), call.bias.double()
    if norm := call.norm:
        x = F.group_norm(x, norm.groups, norm.weight.double(), norm.bias.double(), norm.eps)
        if norm.scale is not None:
            x = x * (1 + norm.scale[..., None, None]) + norm.shift[..., None, None]
        x = F.silu(x) if norm.silu else x
    if call.resampling is Resampling.ENLARGE:
        y = F.conv_transpose2d(x, weight.transpose(0, 1), bias, stride=2, padding=1)
    else:
        y = F.conv2d(x, weight, bias, call.resampling.value[0], weight.shape[2] // 2)
    if call.bypass:
        y = y + F.conv2d(torch.cat(call.bypass, 1).double(), call.bypass_weight.double())
    return y if call.residual is None else y + call.residual


def assert_right(call, expected):
    call.moments.zero_()
    found, unit = fused_conv.convolve(call), torch.finfo(call.weight.dtype).eps
    assert (found - expected).norm() < unit * expected.norm()
    assert (found - expected).abs().max() < 2 * unit * expected.abs().max()
    quads = found.double().unflatten(1, (-1, 4)).flatten(2)
    sums, squares = call.moments.unbind(2)
    assert ((sums - quads.sum(2)).abs() <= unit * quads.abs().sum(2)).all()
    torch.testing.assert_close(squares, quads.square().sum(2), rtol=2 * unit, atol=0)
    return found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", LAYERS)
def test_equals_torchs_layers(device, name, dtype):
    torch.manual_seed(0)
    for samples, sides in ((3, (1, 1)), (2, (5, 9))):
        call = a_call(samples, sides, *LAYERS[name], dtype, device)
        assert_right(call, by_torch(call))


@pytest.mark.parametrize("device", [HOPPER], indirect=True)
@pytest.mark.parametrize(
    ("samples", "sides"), [(1, (4, 4)), (5, (3, 2)), (3, (19, 21)), (40, (32, 32))]
)
@pytest.mark.parametrize("name", LAYERS)
def test_every_tiling_is_right_and_repeats(device, name, samples, sides, monkeypatch):
    torch.manual_seed(0)
    call = a_call(samples, sides, *LAYERS[name], device=device)
    expected, layer = by_torch(call), hopper.Layer.of(call)
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    convolve = hopper.convolve
    for tiling in plan.tilings(layer.geometry, len(layer.products()), processors):
        monkeypatch.setattr(hopper, "convolve", partial(convolve, tiling=tiling))
        assert torch.equal(assert_right(call, expected), fused_conv.convolve(call, overlap=True))


@pytest.fixture(scope="module")
def host_module(tmp_path_factory):
    return hopper_on_host.build(tmp_path_factory.mktemp("hopper"))


@pytest.fixture
def on_host(host_module, monkeypatch):
    """Returns a function that sends calls to the kernel's source on the CPU, in one tiling."""
    processors = SimpleNamespace(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: processors)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(hopper, "extension", lambda: host_module)
    monkeypatch.setattr(hopper, "_plan", hopper._plan.__wrapped__)
    monkeypatch.setattr(dispatch, "serves", lambda device, dtype: True)
    convolve = hopper.convolve
    return lambda tiling: monkeypatch.setattr(hopper, "convolve", partial(convolve, tiling=tiling))


def test_the_kernels_source_on_the_host(on_host):
    """Each kind of layer meets three of the tiles. One block takes them all, or several each."""
    torch.manual_seed(0)
    for number, layer in enumerate(LAYERS.values()):
        for turn in range(3):
            rows, strips = plan.TILES[(number + 2 * turn) % len(plan.TILES)]
            call = a_call(*((2, (rows + 1, 3)), (1, (2, 9)), (3, (1, 1)))[turn], *layer)
            found = hopper.Layer.of(call)
            splits = min(1 if rows == 16 else 1 + turn**2, len(found.products()))
            tiles = plan.count_tiles(found.geometry, rows, strips)
            on_host(plan.Tiling(rows, strips, splits, tiles if splits > 1 else 1))
            assert_right(call, by_torch(call))
    on_host(None)
    assert_drops_as_group_norm("cpu", (5, 9))


def follow_plan(call, splits):
    """The products that the kernel is told to make, on whole images."""
    sources = [*(*call.inputs, None)[:2], *(*call.bypass, None, None)[:2]]
    channels = tuple(0 if source is None else source.shape[1] for source in sources)
    (step, spread), out = call.resampling.value, torch.zeros(call.shape, dtype=torch.float64)
    height, width = (side // spread for side in call.shape[2:])
    for chunk, taps in plan.products(
        channels, call.resampling, call.weight.shape[2], False, splits
    ):
        image = sources[chunk.source][:, chunk.channel :][:, : plan.CHUNK].double()
        image = image[..., chunk.row_phase :: step, chunk.column_phase :: step]
        halo = F.pad(image, (1, 1, 1, 1), value=0 if chunk.bordered else torch.nan)
        for tap in taps:
            matrix = (call.weight, call.bypass_weight)[tap.matrix].flatten(2).double()
            for down, right in torch.cartesian_prod(*[torch.arange(spread)] * 2).tolist():
                part = matrix[:, tap.column :, tap.position - 4 * down - right][:, : image.shape[1]]
                shifted = halo[..., tap.down + down :, tap.right + right :][..., :height, :width]
                out[..., down::spread, right::spread] += torch.einsum(
                    "oc,nchw->nohw", part, shifted
                )
    return out + call.bias[:, None, None]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(["plain", "shortcut", "qkv", "down", "up"]),
    st.lists(st.sampled_from([8, 64, 72, 136]), min_size=1, max_size=2),
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.integers(1, 4),
)
def test_the_plan_adds_up_to_the_convolution(name, inputs, sides, splits):
    torch.manual_seed(0)
    side, more = LAYERS[name][2:]
    more = {key: value for key, value in more.items() if key in ("bypass", "resampling")}
    call = a_call(2, sides, inputs, 4, side, more)
    torch.testing.assert_close(follow_plan(call, splits), by_torch(call))


def test_the_widest_layers_fit_the_kernels_arguments():
    most = fused_conv.MOST_CHANNELS
    for channels, resampling in (
        ((most, most, 0, 0), Resampling.NONE),
        ((most, 0, most, most), Resampling.NONE),
        ((most, 0, 0, 0), Resampling.REDUCE),
    ):
        work = plan.products(channels, resampling, 3, True, 1)
        assert len(work) <= plan.MOST_CHUNKS
        assert sum(len(taps) for _, taps in work) <= plan.MOST_TAPS


def test_what_does_not_fit_never_reaches_the_kernel():
    call = a_call(2, (4, 4), *LAYERS["residual"])
    for change in (
        {"inputs": (call.inputs[0].contiguous(),)},
        {"inputs": (call.inputs[0][:1],)},
        {"weight": call.weight.half()},
        {"bias": call.bias[1:]},
        {"residual": call.residual[..., :2]},
        {"moments": call.moments.float()},
        {"resampling": Resampling.ENLARGE},
        {"norm": call.norm._replace(groups=32)},
        {"norm": call.norm._replace(scale=call.norm.scale.T.contiguous().T)},
    ):
        with pytest.raises(ValueError, match="fused_conv"):
            fused_conv.convolve(call._replace(**change))


def test_the_kernels_neither_spill_nor_wait_for_each_product():
    pytest.importorskip("triton")
    spec = importlib.util.find_spec("dvdp_kernels._fused_conv_cuda")
    if spec is None:
        pytest.skip("built without nvcc 12.3")
    usage = re.findall(r"STACK:(\d+).*LOCAL:(\d+)", cuobjdump("-res-usage", spec.origin))
    assert usage == [("0", "0")] * 2 * len(plan.TILES)
    # ptxas ends a group after every product when it cannot prove that they may overlap.
    products = re.findall(r"HGMMA.*", cuobjdump("-sass", spec.origin))
    assert 4 * sum("gsb0" in product for product in products) == len(products) > 0


def test_dropout_and_statistics_are_those_of_group_norm(device):
    assert_drops_as_group_norm(device, (19, 10))


def assert_drops_as_group_norm(device, sides):
    torch.manual_seed(0)
    call = a_call(3, sides, *LAYERS["skip"], device=device)
    seed, statistics = (
        torch.tensor(-(2**40) - 5, device=device),
        torch.empty(3, 2, 384, device=device),
    )
    norm = call.norm._replace(dropout=0.3, dropout_seed=seed, statistics=statistics)
    y, _, expected = evaluate(norm.operands(*(x.double() for x in call.inputs)), norm.options)
    assert_right(call._replace(norm=norm), by_torch(call._replace(inputs=(y,), norm=None)))
    torch.testing.assert_close(statistics, torch.stack(expected, 1).float())
