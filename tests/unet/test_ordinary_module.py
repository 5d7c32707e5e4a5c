"""Whatever is done to a UNet's layers has the effect that it has on plain torch's."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune

import dvdp
import dvdp_kernels as dk
from dvdp import Guided, Process, StepConfig, TrainStep
from dvdp.unet.blocks import Block
from dvdp.unet.fast import check
from graph_stand_in import TORCH_VERSIONS, stand_in
from unets import random_unet

PROCESS, SHAPE = Process((500,), "v"), (2, 3, 8, 8)
U, T = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)), torch.tensor([3, 700])


def sample(model, **options):
    return PROCESS.sample(model, SHAPE, steps=4, seed=0, **options)


def in_torch(unet):
    """A copy whose layers are torch's own, and which therefore calls every one."""
    twin = copy.deepcopy(unet)
    for layer in twin.modules():
        if type(layer) in (dk.nn.Conv2d, dk.nn.GroupNorm, dk.nn.Linear):
            layer.__class__ = type(layer).__base__
    assert twin.fast_path() is None
    return twin


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_the_fast_path_is_of_this_source():
    """After a change to the network, bring unet/fast into step, and then the checksum."""
    assert check.source_checksum() == check.SOURCE_CHECKSUM
    assert random_unet().fast_path() is not None


def test_an_edit_of_the_source_is_run(monkeypatch):
    monkeypatch.setattr(check, "source_checksum", lambda: check.SOURCE_CHECKSUM + 1)
    monkeypatch.setattr(check, "_source_is_stock", check._source_is_stock.__wrapped__)
    with pytest.warns(UserWarning, match="edited"):
        assert random_unet().fast_path() is None


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_fast_path_equals_the_layers(checkpointing):
    unet, labels = random_unet(classes=3), torch.tensor([0, 3])
    unet.checkpointing = checkpointing
    results = []
    for model in (unet, in_torch(unet)):
        out = model(U, T, labels)
        results.append([out, *torch.autograd.grad(out, [*model.parameters()], U / U.numel())])
    assert_near(*results)


class Negated(nn.GroupNorm):
    def forward(self, x):
        return -super().forward(x)


def biased_shortcut(unet):
    layer = unet.decoder[0].shortcut
    layer.bias = nn.Parameter(torch.linspace(-1, 1, layer.out_channels))


CHANGES = {
    "a hook on a norm": lambda n: n.encoder[0].norm2.register_forward_hook(lambda m, i, y: -y),
    "a hook on a block": lambda n: n.middle[0].register_forward_hook(lambda m, i, y: y.tanh()),
    "a subclass": lambda n: setattr(n.encoder[0], "norm1", Negated(4, 16)),
    "pruning": lambda n: prune.l1_unstructured(n.norm, "weight", 0.5),
    "a parametrisation": lambda n: nn.utils.parametrizations.spectral_norm(n.up[0]),
    "a bias on a shortcut": biased_shortcut,
    "another padding": lambda n: setattr(n.down[0], "padding_mode", "circular"),
    "another epsilon": lambda n: setattr(n.norm, "eps", 1.0),
    "other heads": lambda n: setattr(n.middle[0].attention, "heads", 1),
    "no attention": lambda n: setattr(n.middle[0], "attention", None),
    "a method": lambda n: setattr(n, "leave", lambda x: x[:, :3]),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_layer_is_called(change):
    unet, twin = random_unet().eval(), in_torch(random_unet()).eval()
    before = sample(unet)
    for model in (unet, twin):
        torch.manual_seed(0)
        CHANGES[change](model)
    assert_near(unet(U, T), twin(U, T))
    assert_near(sample(unet), sample(twin))
    assert not torch.allclose(sample(unet), before, atol=1e-3)


def test_a_replaced_method_is_called(monkeypatch):
    unet, forward = random_unet(), Block.forward
    before = unet(U, T)
    monkeypatch.setattr(Block, "forward", lambda *inputs: forward(*inputs).tanh())
    assert_near(unet(U, T), in_torch(unet)(U, T))
    assert not torch.allclose(unet(U, T), before, atol=1e-2)


def test_parameters_are_read_within_their_modules_calls():
    unet = random_unet()
    expected = sample(unet)
    for layer in (m for m in unet.modules() if hasattr(m, "weight")):
        kept = {p: p.data for p in layer.parameters()}

        def restore(*_, kept=kept):
            for parameter, data in kept.items():
                parameter.data = data

        def spoil(*_, kept=kept):
            for parameter, data in kept.items():
                parameter.data = data * torch.nan

        spoil(), layer.register_forward_pre_hook(restore), layer.register_forward_hook(spoil)
    assert_near(sample(unet), expected)


def test_accelerates_offloading():
    unet = random_unet()
    expected = sample(unet)
    pytest.importorskip("accelerate").cpu_offload(unet, execution_device="cpu")
    assert unet.stem.weight.is_meta
    assert_near(sample(unet), expected)


def test_diffusers_group_offloading():
    unet = random_unet()
    expected, cpu = sample(unet), torch.device("cpu")
    hooks = pytest.importorskip("diffusers.hooks")
    hooks.apply_group_offloading(unet, cpu, cpu, offload_type="leaf_level")
    assert_near(sample(unet), expected)


def test_diffusers_layerwise_casting():
    unet, rounded = random_unet(), random_unet()
    hooks = pytest.importorskip("diffusers.hooks")
    hooks.apply_layerwise_casting(unet, torch.float8_e4m3fn, torch.float32)
    assert unet.stem.weight.dtype == torch.float8_e4m3fn
    rounded.load_state_dict(unet.state_dict())
    assert_near(sample(unet), sample(rounded))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_pefts_lora_trains_and_merges(precision):
    peft, unet = pytest.importorskip("peft"), random_unet()
    targets = ["conv1", "qkv", "shortcut", "up.0", "modulation"]
    model = peft.get_peft_model(unet, peft.LoraConfig(r=2, target_modules=targets))
    before, step = sample(model), TrainStep(model, PROCESS, StepConfig(precision))
    for stage in (0, 1):
        step(U.tanh(), None, stage, 1e-2)
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    adapted, merged = sample(model), model.merge_and_unload()
    assert merged.fast_path() is not None
    assert_near(sample(merged), adapted)
    assert not torch.allclose(adapted, before, atol=1e-3)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_sharding():
    from torch.distributed.fsdp import fully_shard

    unet, twin = random_unet(), random_unet()
    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    for module in (*unet.encoder, *unet.middle, *unet.decoder, unet):
        fully_shard(module, mesh=mesh)
    for model in (unet, twin):
        PROCESS.loss(model, U.tanh(), generator=torch.Generator().manual_seed(0)).backward()
    assert_near(
        [p.grad.full_tensor() for p in unet.parameters()], [p.grad for p in twin.parameters()]
    )
    assert_near(sample(unet), sample(twin))


@pytest.mark.usefixtures("one_rank")
def test_guidance_of_a_ddp_model():
    unet, labels = random_unet(classes=3), torch.tensor([0, 2])
    wrapped = nn.parallel.DistributedDataParallel(unet)
    assert_near(*(sample(Guided(model, 2.0), labels=labels) for model in (wrapped, unet)))


def test_onnx_export(tmp_path):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    unet, path = random_unet(multipliers=(1, 2), attention_levels=()).eval(), tmp_path / "unet.onnx"
    torch.onnx.export(unet, (U, T), path, dynamo=True, verbose=False)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (out,) = session.run(None, {"u": -U.numpy(), "t": T.numpy()})
    assert_near(torch.from_numpy(out), unet(-U, T))


MEDDLING = {
    "assigned": lambda n: n.load_state_dict(random_unet().state_dict(), assign=True),
    "given new data": lambda n: setattr(n.head.weight, "data", n.head.weight.detach().clone()),
    "frozen": lambda n: n.head.weight.requires_grad_(False),
    "hooked": lambda n: n.head.register_forward_hook(lambda *_: None),
    "given a gradient hook": lambda n: n.head.weight.register_hook(torch.neg),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("meddling", MEDDLING)
def test_a_step_refuses_a_model_that_changed_under_it(meddling, precision):
    step = TrainStep(random_unet(), PROCESS, StepConfig(precision))
    step(U.tanh(), None, 0, 1e-3)
    MEDDLING[meddling](step.model)
    with pytest.raises(ValueError, match="after this TrainStep was made"):
        step(U.tanh(), None, 0, 1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_hooks_that_came_first_are_honoured(precision):
    unet = random_unet()
    unet.head.weight.register_hook(torch.zeros_like)
    before = copy.deepcopy(unet.state_dict())
    TrainStep(unet, PROCESS, StepConfig(precision))(U.tanh(), None, 0, 1e-3)
    assert [n for n, p in unet.named_parameters() if torch.equal(p, before[n])] == ["head.weight"]


@pytest.mark.parametrize("graphs", [False, True])
def test_a_callbacks_edits_are_seen(graphs):
    def sampled(unet):
        return sample(unet, callback=lambda state: unet.head.weight.data.mul_(-1.5))

    expected = sampled(in_torch(random_unet()))
    if not graphs:
        return assert_near(sampled(random_unet()), expected)
    with stand_in(TORCH_VERSIONS[-1]) as device:
        assert_near(sampled(random_unet()), expected)
    assert device.replays


def test_a_watcher_leaves_the_weights_frozen(monkeypatch):
    unet, seen = random_unet(), []
    expected = sample(unet)
    monkeypatch.setattr(nn.Module, "__call__", None)
    assert torch.equal(sample(unet, callback=dvdp.watcher(seen.append)), expected)
    assert len(seen) == 5


def test_threads_keep_dropout_off_for_one_another():
    unet = random_unet(dropout=0.5)
    expected, second_began, first_ended = sample(unet), threading.Event(), threading.Event()

    def second():
        return sample(unet, callback=lambda state: (second_began.set(), first_ended.wait(20)))

    with ThreadPoolExecutor(1) as pool:
        jobs = []
        sample(
            unet,
            callback=lambda _: jobs or (jobs.append(pool.submit(second)), second_began.wait(20)),
        )
        first_ended.set()
        assert_near(jobs[0].result(), expected)
    assert all(layer.training for layer in unet.modules())
