"""The UNet, against diffusers' network of the same shape on the same weights."""

import pytest
import torch
from torch import nn

import dvdp_kernels as dk
from dvdp import UNet, UNetConfig
from unets import SMALL, as_diffusers, random_unet

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def inputs(device="cpu", shape=(3, 3, 8, 16)):
    u = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    t, labels = torch.tensor([0, 500, 999]), torch.tensor([2, 0, 3])
    return u.to(device), t[: len(u)].to(device), labels[: len(u)].to(device)


def relative(actual, expected):
    return float((actual.double() - expected).norm().detach() / expected.norm().detach())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("shape", [(3, 3, 8, 16), (1, 1, 4, 4)])
@pytest.mark.usefixtures("either_convolution")
def test_values_and_gradients_are_those_of_diffusers(device, dtype, tolerance, shape):
    unet = random_unet(channels=shape[1], classes=3).to(device)
    peer, sources = as_diffusers(unet)
    u, t, labels = inputs(device, shape)
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        torch.autocast(device, dtype, enabled=dtype != torch.float32),
    ):
        out = unet(u, t, labels)
        with torch.no_grad():
            inferred = unet(u, t, labels)
        out.backward(u.to(dtype))
    expected = peer(u.double(), t, labels).sample
    assert out.dtype == dtype
    assert max(relative(out, expected), relative(inferred, expected)) < tolerance

    # Carry the peer's gradients back through the mapping from our parameters to its.
    peer_grads = torch.autograd.grad(expected, list(peer.parameters()), u.double())
    mapped = [sources[name].double() for name, _ in peer.named_parameters()]
    pairs = [(m, g) for m, g in zip(mapped, peer_grads, strict=True) if m.requires_grad]
    wanted = torch.autograd.grad(
        [m for m, _ in pairs], list(unet.parameters()), [g for _, g in pairs]
    )
    for (name, parameter), grad in zip(unet.named_parameters(), wanted, strict=True):
        assert relative(parameter.grad, grad) < 4 * tolerance, name


@pytest.mark.parametrize(
    ("preset", "millions"), [("cifar32", 40), ("ffhq256", 125), ("lsun256", 125), ("ffhq1024", 105)]
)
def test_presets_have_the_papers_size(preset, millions):
    with torch.device("meta"):
        unet = UNet.from_preset(preset)
    assert sum(p.numel() for p in unet.parameters()) == pytest.approx(millions * 1e6, rel=0.15)


def test_each_level_has_its_own_depth():
    unet, (u, t, _) = random_unet(blocks=[1, 3, 2]), inputs()
    assert unet.config.depths == (1, 3, 2)
    assert [block.features for block in unet.encoder] == [16] + [32] * 5
    assert [bool(block.attention) for block in unet.decoder] == [0] * 3 + [1] * 4 + [0] * 2
    fast, sides = unet(u, t), []
    for block in (*unet.encoder, *unet.decoder):
        block.register_forward_hook(lambda _, inputs, out: sides.append(out.shape[2]))
    assert relative(fast, unet(u, t)) < 2e-5
    assert sides == [8] + [4] * 3 + [2] * 2 + [2] * 3 + [4] * 4 + [8] * 2
    assert torch.equal(random_unet(blocks=(2, 2, 2))(u, t), random_unet(blocks=2)(u, t))
    assert UNetConfig(blocks=[3]) == UNetConfig(blocks=3)


def test_checkpointing_stores_less_and_changes_nothing():
    unet, (u, t, _) = random_unet(dropout=0.3), inputs()
    outcomes, stored = [], []
    for unet.checkpointing in (False, True):
        sizes = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, sizes=sizes: sizes.append(x.numel() * (x.shape[:1] == (3,))) or x, lambda x: x
        ):
            out = unet(u, t)
        outcomes.append(torch.autograd.grad(out, list(unet.parameters()), u))
        stored.append(sum(sizes))
    torch.testing.assert_close(*outcomes)
    assert stored[1] < 0.7 * stored[0]


def test_dropout_acts_in_training_alone():
    unet, (u, t, _) = random_unet(dropout=0.3), inputs()
    assert not torch.equal(unet(u, t), unet(u, t))
    assert torch.equal(unet.eval()(u, t), random_unet()(u, t))


def test_no_labels_mean_the_null_label():
    unet, (u, t, labels) = random_unet(classes=3), inputs()
    assert torch.equal(unet(u, t), unet(u, t, torch.full_like(t, unet.null_label)))
    assert not torch.equal(unet(u, t), unet(u, t, labels))


@pytest.mark.parametrize("side", [4, 8, 16])
def test_an_embedding_acts_as_a_class_and_a_hint_as_more_channels(side):
    unet, (u, t, labels) = random_unet(embedding_channels=4, hint_channels=2), inputs()
    wider, state = random_unet(channels=5, classes=3), unet.state_dict()
    state["label.weight"] = state.pop("projection.weight").T + state.pop("projection.bias")
    for name in ("head.weight", "head.bias"):
        state[name] = torch.cat([state[name], state[name][:2]])
    wider.load_state_dict(state)
    small = torch.randn(3, 2, 4, 8)
    hint, fitted = (nn.functional.interpolate(small, (s, 2 * s)) for s in (side, 8))
    expected = wider(torch.cat([u, fitted], 1), t + 0.5, labels)[:, :3]
    for call in (unet, unet.run):
        found = call(u, t + 0.5, embedding=nn.functional.one_hot(labels, 4), hint=hint)
        assert relative(found, expected) < 2e-5
    with pytest.raises(ValueError, match=r"needs embedding of shape \(3, 4\), got None"):
        unet(u, t, hint=hint)
    with pytest.raises(ValueError, match="takes no hint"):
        wider(u, t, hint=hint)


def test_neighbouring_timesteps_differ_in_bfloat16():
    unet, (u, _, _) = random_unet().bfloat16(), inputs()
    assert not torch.equal(unet(u, torch.tensor(998)), unet(u, torch.tensor(999)))


def test_hooked_and_replaced_layers_are_called():
    unet, (u, t, labels) = random_unet(classes=3), inputs()
    expected, called = unet(u, t, labels), set()
    assert unet.fast_path()
    layers = [m for m in unet.modules() if isinstance(m, nn.Conv2d | nn.Linear | nn.Embedding)]
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: called.add(layer))
    unet.head = nn.Sequential(unet.head, nn.Tanh())
    torch.testing.assert_close(unet(u, t, labels), expected.tanh())
    assert called == set(layers)
    assert not unet.fast_path()


@pytest.mark.parametrize("change", [{"padding_mode": "circular"}, {"dilation": 2, "padding": 2}])
def test_an_altered_convolution_is_called(change):
    unet, (u, t, _) = random_unet(), inputs()
    altered = nn.Conv2d(16, 16, 3, **{"padding": 1} | change)
    outs = []
    for unet.encoder[0].conv1 in (nn.Sequential(altered), altered):
        outs.append(unet(u, t))
    assert torch.equal(*outs)
    assert not unet.fast_path()


def test_compiles_without_a_break():
    unet, (u, t, labels) = random_unet(classes=3, multipliers=(1, 2), attention_levels=()), inputs()
    compiled = torch.compile(unet, backend="aot_eager", fullgraph=True)
    with dk.use_backend("reference"):  # A compiler sees torch's layers, so the eager side must too.
        outs = [call(u, t, labels) for call in (compiled, unet.run)]
    grads = [torch.autograd.grad(out, unet.stem.weight, u) for out in outs]
    torch.testing.assert_close(*grads)


def test_per_sample_gradients():
    unet, (u, t, _) = random_unet(), inputs()
    gradient = torch.func.grad(lambda u, t: unet(u[None], t).square().sum())
    expected = torch.autograd.grad(unet(u.requires_grad_(), t).square().sum(), u)[0]
    with pytest.warns(UserWarning, match="batching rule"):  # of torch's attention
        assert relative(torch.func.vmap(gradient)(u.detach(), t), expected) < 2e-5


@pytest.mark.parametrize(
    "change",
    [
        {"width": 18},
        {"blocks": 0},
        {"blocks": (1, 2)},
        {"blocks": (1, 0, 1)},
        {"classes": -1},
        {"multipliers": ()},
        {"attention_levels": (3,)},
        {"head_channels": 12},
        {"dropout": 1.0},
    ],
)
def test_a_bad_config_is_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        UNetConfig(**SMALL | change)


def test_bad_inputs_are_named():
    unet, (u, t, labels) = random_unet(), inputs()
    for arguments, message in [
        ((u[:, :2], t), r"shape \(N, 3, H, W\)"),
        ((u[..., :6], t), "multiples of 4"),
        ((u, t[:2]), "t has shape"),
        ((u, t, labels), "no classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            unet(*arguments)
    with pytest.raises(ValueError, match="cifar32"):
        UNet.from_preset("cifar")
