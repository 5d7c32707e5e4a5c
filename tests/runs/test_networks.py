import shutil

import pytest
import torch

import dvdp
from dvdp.runs.networks import adopt_network, describe_network
from small_runs import SMALL, assert_same_state, random_images, train_small, write_classes
from unets import random_unet

IMAGES = random_images(3)


class Mine(torch.nn.Module):
    def __init__(self, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(3, width, 3, padding=1),
            torch.nn.BatchNorm2d(width),
            torch.nn.Conv2d(width, 3, 1),
        )
        self.layers[0].bias.requires_grad_(False)

    def forward(self, u, t):
        return self.layers(u)


def test_a_network_of_ones_own_trains_resumes_and_loads(tmp_path):
    data = write_classes(tmp_path / "data")
    run = train_small(data, tmp_path / "whole", model=Mine(), steps=4, preview_every=2)
    train_small(data, parts := tmp_path / "parts", model=Mine(), steps=2)
    train_small(data, parts, model=Mine(), steps=4, resume=True)
    assert_same_state(tmp_path / "whole", parts)
    assert torch.equal(dvdp.load_run(parts, model=Mine(), device="cpu").sample(2), run.sample(2))
    with pytest.raises(ValueError, match="network of your own, Mine"):
        dvdp.load_run(parts)
    with pytest.raises(ValueError, match="does not fit"):
        dvdp.load_run(parts, model=Mine(width=8))
    with pytest.raises(ValueError, match="no classes"):
        run.sample(labels="cat")


def test_settings_that_would_do_nothing_are_refused(tmp_path):
    with pytest.raises(ValueError, match="width shapes the built-in UNet"):
        train_small(IMAGES, tmp_path, model=Mine(), width=8)


def small_diffusers_unet(channels=3):
    diffusers = pytest.importorskip("diffusers")
    return diffusers.UNet2DModel(
        sample_size=8,
        in_channels=channels,
        out_channels=channels,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_fine_tuning_starts_from_the_pretrained_function(tmp_path, in_pipeline):
    unet, source = small_diffusers_unet().eval(), tmp_path / "source"
    if in_pipeline:
        from diffusers import DDPMPipeline, DDPMScheduler

        DDPMPipeline(unet, DDPMScheduler(prediction_type="v_prediction")).save_pretrained(source)
    else:
        unet.save_pretrained(source)
    data, out = write_classes(tmp_path / "data"), tmp_path / "run"
    settings = {name: SMALL[name] for name in SMALL.keys() - {"size", "width", "multipliers"}}
    run = dvdp.train(data, out, pretrained=source, steps=1, lr=0, **settings)
    assert (run.shape, run.process.prediction) == ((3, 8, 8), "v" if in_pipeline else "eps")
    u, t = torch.randn(2, 3, 8, 8), torch.tensor([5, 900])
    torch.testing.assert_close(run.model(u, t, torch.tensor([0, 2])), unet(u, t).sample)

    shutil.rmtree(source)
    run = dvdp.train(data, out, steps=3, lr=0.01, activation_checkpointing=True, resume=True)
    assert not torch.equal(run.model.unet.conv_in.weight, unet.conv_in.weight)
    assert torch.equal(dvdp.load_run(out, device="cpu").sample(guidance=2), run.sample(guidance=2))


def test_a_diffusers_unet_given_in_python_needs_no_code_to_load(tmp_path):
    run = train_small(IMAGES, tmp_path / "a", model=small_diffusers_unet(), steps=1)
    assert torch.equal(dvdp.load_run(tmp_path / "a", device="cpu").sample(1), run.sample(1))
    with pytest.raises(ValueError, match="maps 4 channels to 4; the data has 3"):
        train_small(IMAGES, tmp_path / "b", model=small_diffusers_unet(channels=4))


def small_unet(**options):
    return random_unet(multipliers=(1, 2), attention_levels=(1,), **options)


class Adapter(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base, self.gain = layer, torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.gain * self.base(x)


def circular():
    model = small_unet()
    model.stem.padding_mode = "circular"
    return model


def adapted():
    model = small_diffusers_unet()
    model.conv_in = Adapter(model.conv_in)
    return model


@pytest.mark.parametrize(
    ("make", "change"), [(circular, "stem.padding_mode"), (adapted, "conv_in")]
)
def test_a_changed_network_does_not_reopen_as_the_stock_one(make, change, tmp_path):
    run = train_small(IMAGES, tmp_path / "run", model=make(), steps=1)
    with pytest.raises(ValueError, match=f"{change}: pass one as model="):
        dvdp.load_run(tmp_path / "run")
    with pytest.raises(ValueError, match="pass one as model="):
        dvdp.train(IMAGES, tmp_path / "run", steps=2, resume=True)
    with pytest.raises(ValueError, match=r"the given model lacks|does not fit"):
        dvdp.load_run(tmp_path / "run", model=small_unet())
    again = dvdp.load_run(tmp_path / "run", model=make(), device="cpu")
    assert torch.equal(again.sample(1), run.sample(1))

    from dvdp.diffusers import export

    for source in (run, tmp_path / "run"):
        with pytest.raises(TypeError, match=f"cannot store .*{change}"):
            export(source, tmp_path / "pipeline")


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.norm, "eps", 0.1),
        lambda m: setattr(m.middle[0].attention, "heads", 4),
        lambda m: setattr(m.head, "bias", None),
        lambda m: setattr(m.middle[1].conv2, "weight", m.middle[0].conv1.weight),
        lambda m: setattr(m, "embed", lambda *arguments: None),
        lambda m: m.middle.append(torch.nn.Identity()),
        lambda m: m.register_buffer("offset", torch.ones(1), persistent=False),
        lambda m: m.stem.register_forward_hook(lambda _, inputs, out: -out),
        lambda m: torch.nn.utils.parametrizations.weight_norm(m.time1),
    ],
)
def test_any_change_makes_a_network_ones_own(change):
    change(model := small_unet())
    assert describe_network(model)["kind"] == "custom"


def test_what_changes_no_result_leaves_a_network_stock():
    ours, theirs = small_unet(), small_diffusers_unet()
    ours.checkpointing, ours.note = True, "mine"
    ours.to(memory_format=torch.channels_last).half().eval().compile(backend="eager")
    theirs.enable_gradient_checkpointing()
    state = torch.get_rng_state()
    assert describe_network(ours)["kind"] == "unet"
    assert describe_network(adopt_network(theirs))["kind"] == "diffusers"
    assert torch.equal(state, torch.get_rng_state())


def test_frozen_parameters_stay_frozen_on_resuming(tmp_path):
    for name, steps in (("whole", 2), ("parts", 1)):
        model = small_unet()
        model.encoder.requires_grad_(False)
        train_small(IMAGES, tmp_path / name, model=model, steps=steps)
    dvdp.train(IMAGES, tmp_path / "parts", steps=2, resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    with pytest.raises(ValueError, match="its head_channels is 4"):
        dvdp.load_run(tmp_path / "parts", model=small_unet(head_channels=4))


def test_a_changed_network_that_was_stored_as_stock_asks_for_the_model(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("dvdp.runs.networks.first_change", lambda *_: None)  # as 0.3.0 described it
        run = train_small(IMAGES, tmp_path, model=adapted(), steps=1)
    with pytest.raises(ValueError, match="pass one as model="):
        dvdp.load_run(tmp_path)
    again = dvdp.load_run(tmp_path, model=adapted(), device="cpu")
    torch.testing.assert_close(again.sample(1), run.sample(1))  # Only the second is fused.
