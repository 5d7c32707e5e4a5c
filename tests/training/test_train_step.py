"""TrainStep, against a loop written with torch's own optimiser and utilities."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import dvdp_kernels as dk
from dvdp import Process, StepConfig, TrainStep
from dvdp.training import gradients
from dvdp.training import step as train_step
from dvdp.unet.fast import path
from dvdp_kernels.ops.adamw import reference
from graph_stand_in import TORCH_VERSIONS, Fault, HostReads, stand_in
from unets import random_unet

PROCESS = Process((300,))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Plain(nn.Module):
    """Somebody else's network: a buffer, and tied, frozen and unused parameters."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3)
        self.again, self.unused = self.first, nn.Parameter(torch.zeros(5))
        self.frozen = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, u, t):
        return self.frozen * self.again(self.norm(self.first(u)).tanh())


class Fixed(Process):
    """A loss with no randomness, so that a batch can be cut up."""

    def loss(self, model, images, stage, **conditioning):
        t = torch.full((len(images),), 7, device=images.device)
        return (model(images, t, **conditioning) - images).square().mean()


def batch(step=0, count=4):
    torch.manual_seed(step)
    return torch.randint(256, (count, 3, 16, 16), dtype=torch.uint8)


def take(step, numbers, labels=None):
    return [step(batch(n), labels, n % 2, 1e-3 * (1 + n % 3))[0] for n in numbers]


def distance(first, second, prefix=""):
    names = [name for name in first if name.startswith(prefix)]
    a, b = (torch.cat([s[n].flatten().double().cpu() for n in names]) for s in (first, second))
    return float((a - b).norm() / b.norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("network", "precision", "tolerance"),
    [(Plain, "fp32", 1e-5), (random_unet, "fp32", 1e-3), (random_unet, "bf16", 3e-2)],
)
@pytest.mark.parametrize("either_convolution", ["winograd", "torch"], indirect=True)
def test_equals_a_plain_loop(device, network, precision, tolerance, either_convolution):
    assert_equals_a_plain_loop(device, network, precision, tolerance)


def test_the_gpus_step_in_tritons_interpreter(monkeypatch):
    """Half-precision gradients that take their matrices' places, and the Triton update."""
    if torch.cuda.is_available():
        pytest.skip("the other tests run it on the GPU")
    pytest.importorskip("triton")
    monkeypatch.setattr(train_step, "_LARGE_MATRIX", 16 * 16 * 9)
    with dk.use_backend("triton"):
        step = assert_equals_a_plain_loop(
            "cpu", lambda: random_unet(multipliers=(1,), attention_levels=()), "bf16", 3e-2, 2
        )
    assert step._half is step._optimizer.gradient_buffers[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("either_convolution", ["fused"], indirect=True)
def test_the_fused_convolutions_are_as_near_to_float32(device, either_convolution, monkeypatch):
    def state(precision):
        step = TrainStep(random_unet().to(device), PROCESS, StepConfig(precision))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            take(step, range(6))
        return step.state_dict()

    if not path.can_fuse(random_unet().to(device), torch.bfloat16):
        pytest.skip("needs an sm_90 GPU")
    exact, fused = state("fp32"), state("bf16")
    monkeypatch.setattr(path, "can_fuse", lambda model, dtype: False)
    plain = state("bf16")
    assert distance(fused, plain, "exp_avg.") > 0
    for prefix in ("exp_avg.", "model.", "ema."):
        assert distance(fused, exact, prefix) < 1.25 * distance(plain, exact, prefix)


def assert_equals_a_plain_loop(device, network, precision, tolerance, steps=6):
    model = network().to(device)
    twin, average = copy.deepcopy(model), copy.deepcopy(model)
    config = StepConfig(precision, clip_norm=0.3, weight_decay=0.1, ema_decay=0.3)
    step = TrainStep(model, PROCESS, config)
    optimizer, losses = torch.optim.AdamW(twin.parameters(), weight_decay=0.1), []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = take(step, range(steps))
        for n in range(steps):
            images = batch(n).to(device) / 127.5 - 1
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
                losses.append(PROCESS.loss(twin, images, stage=n % 2))
            optimizer.zero_grad()
            losses[-1].backward()
            nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 + n % 3)
            optimizer.step()
            for mean, weight in zip(average.parameters(), twin.parameters(), strict=True):
                mean.data.lerp_(weight.data, 1 - min(0.3, (2 + n) / (11 + n)))
    torch.testing.assert_close(actual, losses, rtol=tolerance, atol=0)
    moments = {
        f"exp_avg.{name}": optimizer.state[p]["exp_avg"]
        for name, p in twin.named_parameters()
        if p in optimizer.state
    }
    assert distance(moments, step.state_dict()) < tolerance
    assert distance(model.state_dict(), twin.state_dict()) < tolerance / 10
    averaged = dict(average.named_parameters(remove_duplicate=False))
    assert (
        distance({n: p.data for n, p in averaged.items()}, step.ema_state_dict()) < tolerance / 10
    )
    return step


@pytest.mark.usefixtures("either_convolution")
@pytest.mark.parametrize("accumulation", [2, 9])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 1e-2)])
def test_accumulation_equals_the_whole_batch(accumulation, precision, tolerance):
    states, losses = [], []
    for pieces in (1, accumulation):
        config = StepConfig(precision, pieces, label_dropout=0)
        step = TrainStep(random_unet(classes=5), Fixed(()), config)
        losses.append(step(batch(count=5), torch.arange(5), 0, 1e-3)[0])
        states.append(step.state_dict())
    torch.testing.assert_close(*losses, **{} if precision == "fp32" else {"rtol": 1e-2, "atol": 0})
    assert distance(*states, "exp_avg.") < tolerance


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_tied_and_frozen_matrices_and_weights_changed_between_steps(precision):
    model = random_unet()
    model.middle[1].conv2.weight = model.middle[0].conv1.weight
    model.down[0].weight.requires_grad_(False)
    step = TrainStep(model, Fixed(()), StepConfig(precision, clip_norm=0, betas=(0, 0)))
    images = batch() / 127.5 - 1
    step(images, None, 0, 1e-3)
    model.up[0].weight.data.neg_()
    twin = copy.deepcopy(model).double()
    step(images, None, 0, 1e-3)
    Fixed(()).loss(twin, images.double(), 0).backward()
    state = step.state_dict()
    for name in ("middle.0.conv1.weight", "up.0.weight", "down.1.weight", "modulation.weight"):
        found, wanted = state[f"exp_avg.{name}"], twin.get_parameter(name).grad
        assert (found - wanted).norm() < (1e-4 if precision == "fp32" else 0.1) * wanted.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("either_convolution", ["torch", "fused"], indirect=True)
def test_gradients_may_overwrite_their_matrices(
    device, checkpointing, either_convolution, monkeypatch
):
    states = []
    for large in (2**40, 1):
        monkeypatch.setattr(train_step, "_LARGE_MATRIX", large)
        model = random_unet(classes=4, dropout=0.2).to(device)
        model.checkpointing = checkpointing
        step = TrainStep(model, PROCESS, StepConfig("bf16"))
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            take(step, range(5), torch.arange(4))
        assert any(leaf._backward_hooks for leaf in step._leaves.values()) == (large == 1)
        states.append(step.state_dict())
    assert distance(*states, "exp_avg.") <= (0 if device == "cpu" else 1e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_reference_update_is_the_same_in_any_pieces(precision, monkeypatch):
    states = []
    for piece in (2**40, 4096):
        monkeypatch.setattr(reference, "_PIECE", piece)
        with dk.use_backend("reference"):
            step = TrainStep(random_unet(), PROCESS, StepConfig(precision, clip_norm=0.1))
            take(step, range(3))
        states.append(step.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.usefixtures("either_convolution")
def test_resuming_is_exact(precision):
    def fresh():
        return TrainStep(random_unet(classes=4, dropout=0.2), PROCESS, StepConfig(precision))

    unbroken, first, second, labels = fresh(), fresh(), fresh(), torch.arange(4)
    take(unbroken, range(4), labels)
    take(first, range(2), labels)
    second.load_state_dict(first.state_dict())
    take(second, range(2, 4), labels)
    assert unbroken.state_dict()["updates"] > 0
    torch.testing.assert_close(second.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_bad_gradient_changes_nothing_but_the_loss_scale(device, precision):
    step = TrainStep(random_unet().to(device), PROCESS, StepConfig(precision))
    good = batch() / 127.5 - 1
    assert not step(good, None, 0, 1e-3)[1]
    before = step.state_dict()
    assert step(good * torch.nan, None, 0, 1e-3)[1]
    if precision == "fp16":
        before |= {"loss_scale": before["loss_scale"] / 2, "good_steps": 0 * before["good_steps"]}
    torch.testing.assert_close(step.state_dict(), before, rtol=0, atol=0)
    assert not step(good, None, 0, 1e-3)[1]


@pytest.mark.parametrize("clip_norm", [0, 0.01, 100])
def test_the_loss_scale_is_undone(clip_norm):
    states = []
    for precision in ("fp16", "fp32"):
        step = TrainStep(random_unet(), PROCESS, StepConfig(precision, clip_norm=clip_norm))
        take(step, [0])
        states.append(step.state_dict())
    assert distance(*states, "exp_avg.") < 1e-2


class Conditioned(Plain):
    def forward(self, u, t, words, gain):
        return self.first(u) * gain[:, None, None, None] + words.mean(1)[..., None, None]


@pytest.mark.parametrize("graphs", [False, True])
def test_any_tensors_are_conditioning(graphs):
    model, twin = Conditioned(), Conditioned()
    config = StepConfig(accumulation=2, clip_norm=0, betas=(0, 0), label_dropout=0, graphs=graphs)
    with stand_in(TORCH_VERSIONS[-1]) as device:
        step = TrainStep(model, Fixed(()), config)
        for n in range(3):
            images = batch(n) / 127.5 - 1
            given = {"words": torch.randn(4, 5, 3), "gain": torch.rand(4)}
            twin.load_state_dict(model.state_dict())
            step(images, given, 0, 1e-2)
            (wanted,) = torch.autograd.grad(
                Fixed(()).loss(twin, images, 0, **given), twin.first.weight
            )
            torch.testing.assert_close(step.state_dict()["exp_avg.first.weight"], wanted)
    assert device.replays == 2 * graphs


def test_labels_are_dropped_at_their_rate():
    seen, model = [], random_unet(classes=2, multipliers=(1,), attention_levels=())
    model.label.register_forward_hook(lambda _, inputs, out: seen.append(inputs[0]))
    labels = torch.zeros(2000, dtype=torch.int64)
    step = TrainStep(model, Process(()), StepConfig(label_dropout=0.25))
    step(torch.zeros(2000, 3, 2, 2), labels, 0, 1e-3)
    assert seen[0].eq(model.null_label).float().mean() == pytest.approx(0.25, abs=0.04)
    assert not labels.any()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.usefixtures("either_convolution")
def test_a_step_reads_nothing_back(precision):
    watched, unwatched = (
        TrainStep(random_unet(classes=4, dropout=0.1), PROCESS, StepConfig(precision))
        for _ in range(2)
    )
    with HostReads():
        losses = take(watched, range(2), torch.arange(4))
        with pytest.raises(Fault, match="host read"):
            float(losses[0])
    take(unwatched, range(2), torch.arange(4))
    # Other kernels would have rounded otherwise.
    torch.testing.assert_close(watched.state_dict(), unwatched.state_dict(), rtol=0, atol=0)


def test_compiles_once_for_each_stage(monkeypatch):
    counter, compile_ = CompileCounter(), torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda m, **options: compile_(m, backend=counter, fullgraph=True, **options),
    )
    steps = [TrainStep(Plain(), PROCESS, StepConfig(compile=flag)) for flag in (True, False)]
    torch.testing.assert_close(*[take(step, range(5)) for step in steps])
    assert counter.frame_count == PROCESS.stages
    assert steps[0].state_dict().keys() == steps[1].state_dict().keys()


def test_misuse_is_named():
    step = TrainStep(random_unet(), PROCESS)
    with pytest.raises(ValueError, match="multiples of 8"):
        step(batch()[..., :12], None, 0, 1e-3)
    with pytest.raises(ValueError, match="labels of shape"):
        step(batch(), torch.arange(3), 0, 1e-3)
    with pytest.raises(TypeError, match="words must be a tensor"):
        step(batch(), {"words": ["a"] * 4}, 0, 1e-3)
    with pytest.raises(ValueError, match="noise is an option"):
        step(batch(), {"noise": batch()}, 0, 1e-3)
    with pytest.raises(ValueError, match="lr"):
        step(batch(), None, 0, float("nan"))
    with pytest.raises(ValueError, match="does not fit"):
        step.load_state_dict(TrainStep(random_unet(classes=2), PROCESS).state_dict())
    with pytest.raises(ValueError, match="has shape"):
        step.load_state_dict(TrainStep(random_unet(channels=1), PROCESS).state_dict())
    with pytest.raises(TypeError, match="float32"):
        TrainStep(step.model.bfloat16(), PROCESS)
    with pytest.raises(ValueError, match="moved or cast"):
        take(step, [0])
    for change in ({"precision": "int8"}, {"accumulation": 0}, {"ema_decay": 2}, {"betas": (1, 0)}):
        with pytest.raises(ValueError, match=next(iter(change))):
            StepConfig(**change)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "accumulation", "checkpointing"), [("bf16", 1, False), ("fp16", 2, True)]
)
def test_graphs_change_nothing_and_never_wait(precision, accumulation, checkpointing):
    states, labels = [], torch.arange(4).pin_memory()
    for graphs in (None, False):
        model = random_unet(classes=4, dropout=0.2).cuda()
        model.checkpointing = checkpointing
        step = TrainStep(model, PROCESS, StepConfig(precision, accumulation, graphs=graphs))
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            losses = take(step, [1, 3, 5, 0, 2, 7], labels)
            torch.cuda.set_sync_debug_mode("error")
            try:
                losses += take(step, [4, 9], labels)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        states.append(step.state_dict() | {"losses": torch.stack(losses)})
    assert distance(*states, "losses") < 1e-3
    assert distance(*states, "exp_avg.") < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"graphs": True}, {"graphs": True, "compile": True}])
def test_another_network_can_ask_for_graphs(options):
    steps = [TrainStep(Plain().cuda(), PROCESS, StepConfig(**o)) for o in (options, {})]
    torch.testing.assert_close(*[take(step, range(6)) for step in steps], rtol=1e-3, atol=0)


@pytest.mark.gpu
def test_buckets_follow_a_replay_under_nccl(monkeypatch):
    monkeypatch.setattr(gradients, "_BUCKET_BYTES", 2**16)
    dist = torch.distributed
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    # With one rank a sum changes nothing, but a doubling that came too early would be lost.
    monkeypatch.setattr(
        dist, "all_reduce", lambda x, send=dist.all_reduce, **k: send(x.mul_(2), **k)
    )
    try:
        configs = [StepConfig("bf16", clip_norm=0, graphs=graphs) for graphs in (None, False)]
        steps = [TrainStep(random_unet().cuda(), PROCESS, config) for config in configs]
        for step in steps:
            take(step, range(8))
    finally:
        dist.destroy_process_group()
    assert distance(*(step.state_dict() for step in steps), "exp_avg.") < 1e-2
