"""A network is sampled as it was trained, wherever that can be known, and never refused wrongly."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

import dvdp
from dvdp import Guided, Process
from dvdp.guided_diffusion import DVDPDiffusion
from small_runs import random_images, train_small, write_classes

SHAPE = (4, 3, 8, 8)
LABELS = torch.tensor([0, 1, 0, 1])


class Network(nn.Conv2d):
    null_label = 2

    def __init__(self):
        super().__init__(3, 3, 1)

    def forward(self, u, t, labels=None):
        return super().forward(u)


def pixels():
    return torch.rand(SHAPE) * 2 - 1


def sample(process, model, **options):
    return process.sample(model, SHAPE, steps=4, seed=0, **options)


def train(process, model, images=None):
    process.loss(model, pixels() if images is None else images).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    return model


def train_by_hand(process, model):
    t, stage = process.draw_times(4)
    u, target = process.diffuse(pixels(), t, stage=stage)
    (model(u, t - 1) - target).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("provenance")
    train_small(write_classes(root / "data"), root / "run", steps=2)
    return root / "run"


@pytest.fixture
def run(folder):
    return dvdp.load_run(folder, device="cpu")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: Guided(model, 2),
        lambda model: partial(model, labels=LABELS),
        lambda model: torch.compile(model, backend="eager"),
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: copy.deepcopy(model).bfloat16(),
        nn.DataParallel,
    ],
)
def test_a_runs_network_refuses_another_process(run, wrap):
    with pytest.raises(ValueError, match=r"trained with Process\(turning_points=\(500,\)"):
        sample(Process((500,)), wrap(run.model), labels=LABELS)


def test_every_way_to_use_a_network_checks_it(run):
    other = Process((400,))
    with pytest.raises(ValueError, match="trained with"):
        dvdp.variational_bound(other, run.model, pixels(), steps=3)
    with pytest.raises(ValueError, match="trained with"):
        DVDPDiffusion(other, steps=3).p_sample_loop(run.model, SHAPE, cond_fn=lambda u, t: u)


def test_the_record_is_no_part_of_the_network(run):
    fresh = dvdp.UNet(run.model.config)
    for model in (run.model, train(run.process, copy.deepcopy(fresh))):
        assert model.fast_path()
        assert model.state_dict().keys() == fresh.state_dict().keys()
        twin = pickle.loads(pickle.dumps(model))
        assert torch.equal(sample(copy.copy(run.process), twin), sample(run.process, model))


@pytest.mark.parametrize("fine_tune", [train, train_by_hand])
def test_fine_tuning_under_another_process(run, fine_tune):
    average = copy.deepcopy(run.model)
    fine_tune(Process((200,)), run.model)
    for mean, weight in zip(average.parameters(), run.model.parameters(), strict=True):
        mean.data.lerp_(weight, 0.5)
    for model in (run.model, average):
        assert sample(Process((200,)), model).shape == SHAPE


def test_the_latest_training_counts():
    first, second, model = Process(), Process(prediction="v"), Network()
    train(second, train(first, model))
    with torch.no_grad():
        first.loss(model, pixels())
    with pytest.raises(ValueError, match="prediction='v'"):
        sample(first, model)
    first.adopt(model)
    assert sample(first, model).shape == SHAPE


def test_weights_that_may_come_from_elsewhere_are_not_refused():
    loaded, by_hand, other = train(Process(), Network()), train(Process(), Network()), Process(())
    assert sample(other, copy.deepcopy(loaded)).shape == SHAPE
    loaded.load_state_dict(Network().state_dict())
    assert sample(other, loaded).shape == SHAPE
    train_by_hand(other, by_hand)
    assert sample(other, by_hand).shape == SHAPE


def test_settings_without_effect_may_differ():
    assert sample(Process((), lambda_min=0.5), train(Process(()), Network())).shape == SHAPE


def test_unit_variance_latents_keep_their_variance():
    class Exact(nn.Module):
        """E[ε | u] for white data of unit variance, under DDPM."""

        def forward(self, u, t):
            alpha_bar = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
            return (1 - alpha_bar[t]).sqrt().view(-1, 1, 1, 1) * u

    model, shape = Exact(), (64, 4, 8, 8)
    Process(()).loss(model, torch.randn(shape))
    assert Process(()).sample(model, shape, steps=200).std() == pytest.approx(1, abs=0.05)
    assert Process(()).sample(model, shape, clip=True).abs().max() == 1


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("way", ["loss", "compiled", "step", "copy", "average", "diffuse"])
def test_clipping_follows_the_training_data(way, latent):
    process, model, images = Process(), Network(), torch.randn(SHAPE) if latent else 1.01 * pixels()
    if way == "loss":
        train(Process(), model, images)
    elif way == "compiled":
        counter = CompileCounter()
        loss = torch.compile(Process().loss, backend=counter, fullgraph=True)
        torch.compiler.reset()
        for _ in range(3):
            loss(model, images, stage=1, labels=LABELS)
        assert counter.frame_count == 1
    elif way == "step":
        dvdp.TrainStep(model, Process())(images, None, 0, 1e-3)
    elif way == "copy":
        model = copy.deepcopy(train(Process(), model, images))
    elif way == "average":
        train(process, copy.deepcopy(model), images)
    else:
        process.diffuse(images, 5)
        assert process.plan() == process.plan(clip=not latent)
    assert torch.equal(sample(process, model), sample(process, model, clip=not latent))
    assert (sample(process, model).abs().max() > 1) == latent
    assert (DVDPDiffusion(process, steps=4).p_sample_loop(model, SHAPE).abs().max() > 1) == latent


@pytest.mark.parametrize(("low", "high"), [(0, 255), (0, 16), (-20, 280), (-1000, 2000)])
def test_unscaled_images_are_refused(low, high):
    images, process = torch.linspace(low, high, 768).view(SHAPE), Process()
    for use in (
        lambda: process.loss(Network(), images),
        lambda: process.loss(Network(), images, stage=0),
        lambda: process.diffuse(images, 5),
        lambda: dvdp.TrainStep(Network(), process)(images, None, 0, 1e-3),
    ):
        with pytest.raises(ValueError, match=f"from {low} to {high}"):
            use()


def test_unscaled_images_that_could_not_be_read_are_refused_at_sampling():
    model = Network()
    torch.compile(Process().loss, backend="eager")(model, torch.full(SHAPE, 255.0), stage=0)
    with pytest.raises(ValueError, match="to 255"):
        sample(Process(), model)


def test_latents_may_have_long_tails():
    images = 8 * torch.randn(SHAPE)
    images[0, 0, 0, 0] = 150
    assert Process().loss(Network(), images).isfinite()


def test_per_sample_gradients_leave_no_record():
    process, model = Process(), Network()

    def loss(image):
        return process.loss(model, image[None], stage=0, t=5, noise=torch.ones(1, 3, 8, 8))

    assert torch.func.grad(loss)(torch.randn(3, 8, 8)).isfinite().all()
    assert sample(process, copy.deepcopy(model)).shape == SHAPE


def test_a_training_step_draws_labels_once_and_measures_nothing():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.name())
            return op(*args, **(kwargs or {}))

    names, process = [], Process()
    step = dvdp.TrainStep(Network(), process)
    step(pixels(), LABELS, 0, 1e-3)
    step(torch.randn(SHAPE), LABELS, 0, 1e-3)
    assert process.clips(step.model)
    images = pixels()
    with Ops():
        step(images, LABELS, 0, 1e-3)
    assert names.count("aten::rand") == 1
    with pytest.raises(ValueError, match="trained with"):
        sample(Process(()), step.model)


def test_a_run_without_label_dropout_has_no_null_label_to_use(tmp_path):
    data = write_classes(tmp_path / "data")
    run = train_small(data, tmp_path / "run", steps=1, label_dropout=0)
    for use in (
        lambda: Guided(run.model, 2),
        lambda: run.sample(guidance=2),
        lambda: sample(run.process, run.model),
    ):
        with pytest.raises(ValueError, match="label_dropout"):
            use()
    assert run.sample(4).shape == SHAPE
    unconditional = train_small(random_images(4), tmp_path / "plain", steps=1, label_dropout=0)
    assert unconditional.sample(4).shape == SHAPE


def test_a_run_on_an_array_of_latents_is_not_clipped(tmp_path):
    train_small(torch.randn(SHAPE), tmp_path / "run", steps=1, value_range=(-1, 1))
    run = dvdp.load_run(tmp_path / "run", device="cpu")
    assert run.sample(4).abs().max() > 1
    assert torch.equal(run.sample(4), sample(run.process, run.model, clip=False))
    pipeline = pytest.importorskip("dvdp.diffusers").export(run, tmp_path / "pipeline")
    assert pipeline(output_type="latent").images.abs().max() > 1


@pytest.mark.gpu
def test_a_given_stage_reads_nothing_back_and_still_finds_latents():
    process, model, images = Process(), Network().cuda(), torch.randn(SHAPE, device="cuda")
    labels = LABELS.cuda()
    process.loss(model, images, stage=0, labels=labels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        process.loss(model, images, stage=0, labels=labels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not Process().clips(model)
    with pytest.raises(ValueError, match="to 255"):
        Process().loss(model, torch.full_like(images, 255))
