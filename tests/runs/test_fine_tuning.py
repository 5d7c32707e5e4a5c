import random
import shutil

import pytest
import torch
from torch.testing import assert_close

import dvdp
from dvdp.cli import main
from small_runs import assert_same_state, random_images, train_small, write_classes

QUICK = {"batch_size": 2, "preview_every": 0, "tensorboard": False, "device": "cpu"}
U, T = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([5, 900])


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    home = tmp_path_factory.mktemp("first")
    settings = {"steps": 6, "lr": 0.02, "noise_schedule": "flow", "shift": 3, "blocks": [1, 2]}
    settings |= {"loss_weight": "min_snr", "snr_gamma": 2}
    run = train_small(write_classes(home / "data"), home / "run", **settings)
    run.export(home / "pipeline")
    run.export(home / "weights", weights_only=True)
    return home, run


def untrained(data, out, pretrained, **settings):
    return dvdp.train(data, out, pretrained=pretrained, steps=1, lr=0, **QUICK | settings)


@pytest.mark.parametrize(
    "source", ["run", "run/checkpoints/step-00000006.safetensors", "pipeline", "weights"]
)
def test_it_brings_its_network_and_process_to_new_classes(first, source, tmp_path, capsys):
    home, old = first
    data = write_classes(tmp_path / "data", classes=("ant", "bee", "cat"))
    new = untrained(data, tmp_path / "run", home / source)
    assert (new.process, new.shape, new.classes) == (old.process, old.shape, ("ant", "bee", "cat"))
    # A cat stays a cat, and a bee starts as no class.
    assert_close(new.model(U, T, torch.tensor([2, 1])), old.model(U, T, torch.tensor([0, 2])))
    said = "100% of the weights, the architecture, the process, the embeddings of 1 of 3 classes"
    assert said in capsys.readouterr().err


def test_without_classes_it_is_the_unconditional_model_and_back(first, tmp_path, capsys):
    home, old = first
    changes = {"turning_points": [300, 600], "noise_schedule": "cosine", "loss_weight": "uniform"}
    plain = untrained(random_images(2, 16, 16, 3), tmp_path / "a", home / "run", **changes)
    assert (plain.shape, plain.process.prediction, plain.process.shift) == ((3, 16, 16), "v", 1)
    assert_close(plain.model(U, T), old.model(U, T))
    assert "turning_points 500 → 300 600" in capsys.readouterr().err
    again = untrained(home / "data", tmp_path / "b", tmp_path / "a")
    assert_close(again.model(U, T, torch.tensor([0, 1])), old.model(U, T))


def test_blocks_keep_their_level_when_depths_change(first, tmp_path):
    (home, old), rng = first, random.Random(0)
    for trial in range(3):
        blocks = [rng.randint(1, 3), rng.randint(1, 3), 1][: 2 + trial % 2]
        shape = {"blocks": blocks, "multipliers": [1, 2, 2][: len(blocks)]}
        new = untrained(home / "data", tmp_path / str(trial), home / "run", **shape).model
        for ours, theirs in (
            (new.encoder[blocks[0]], old.model.encoder[1]),
            (new.decoder[-1], old.model.decoder[-1]),
            (new.up[-1], old.model.up[-1]),
        ):
            assert_close(ours.state_dict(), theirs.state_dict())
        assert_close(new.modulation.weight[-16:], old.model.modulation.weight[-16:])


def test_it_resumes_without_its_source(first, tmp_path):
    home, _ = first
    source, images = shutil.copy(home / "weights", tmp_path), random_images(3)
    for name, steps in (("whole", 3), ("parts", 1)):
        dvdp.train(images, tmp_path / name, pretrained=source, steps=steps, **QUICK)
    (tmp_path / "weights").unlink()
    run = dvdp.train(images, tmp_path / "parts", pretrained=source, steps=3, resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    assert run.config.lr == 0.02


def test_channels_follow_the_model_for_files_and_the_data_for_arrays(first, tmp_path, capsys):
    home, _ = first
    assert untrained(random_images(2, 8, 8, 1), tmp_path / "a", home / "run").shape[0] == 1
    assert "kept 99% of the weights" in capsys.readouterr().err
    assert untrained(home / "data", tmp_path / "b", tmp_path / "a").shape[0] == 1


def test_a_latent_model_brings_its_vae(tmp_path):
    pytest.importorskip("diffusers")
    from tiny_diffusers import tiny_vae

    tiny_vae().save_pretrained(tmp_path / "vae")
    data = write_classes(tmp_path / "data")
    old = train_small(data, tmp_path / "a", vae=tmp_path / "vae", size=16, steps=2, lr=0.02)
    old.export(tmp_path / "weights", weights_only=True)
    assert_close(untrained(data, tmp_path / "b", tmp_path / "weights").sample(2), old.sample(2))


class Own(torch.nn.Conv2d):
    def forward(self, u, t):
        return super().forward(u)


def test_a_network_of_ones_own_needs_the_model(first, tmp_path):
    old = train_small(images := random_images(2), tmp_path / "a", model=Own(3, 3, 1), steps=2)
    assert not main(["export", str(tmp_path / "a"), "--out", str(tmp_path / "w"), "--weights-only"])
    with pytest.raises(ValueError, match="pass one as model="):
        untrained(images, tmp_path / "b", tmp_path / "w")
    new = untrained(images, tmp_path / "b", tmp_path / "w", model=Own(3, 3, 1))
    assert_close(new.model.weight, old.model.weight)
    with pytest.raises(ValueError, match="not both"):
        untrained(images, tmp_path / "c", first[0] / "run", model=Own(3, 3, 1))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("FlowMatchEulerDiscrete", {"shift": 3.0}, {"noise_schedule": "flow", "shift": 3}),
        ("EDMEuler", {"sigma_data": 1.0}, {"noise_schedule": "edm", "sigma_data": 1}),
        ("DDPM", {"prediction_type": "sample"}, {"prediction": "x0"}),
        ("PNDM", {"beta_schedule": "scaled_linear", "beta_end": 0.0195}, {"beta_end": 0.0195}),
        ("EulerDiscrete", {"use_karras_sigmas": True}, {"prediction": "eps"}),
        ("DDPM", {"beta_schedule": "sigmoid"}, {"noise_schedule": "linear"}),
        ("LCM", {}, None),
    ],
)
def test_a_pipelines_schedule_is_read_from_its_config(name, options, expected, tmp_path, capsys):
    diffusers = pytest.importorskip("diffusers")
    from dvdp.training.settings import new_config
    from tiny_diffusers import tiny_unet

    scheduler = getattr(diffusers, f"{name}Scheduler")(**options)
    diffusers.DDPMPipeline(tiny_unet(), scheduler).save_pretrained(tmp_path)
    for source in (tmp_path, tmp_path / "unet"):
        if expected is None:
            with pytest.raises(ValueError, match="cannot use"):
                new_config({"pretrained": source}, random_images(1), None)
            continue
        config = new_config({"pretrained": source}, random_images(1), None)
        assert expected.items() <= vars(config).items()
        assert (config.turning_points, config.lr) == ((150, 350), 5e-5)
        assert capsys.readouterr().err.count("dvdp lacks") == ("sigmoid" in options.values())


def test_a_damaged_scheduler_config_is_not_taken_for_none(first, tmp_path):
    source = shutil.copytree(first[0] / "pipeline", tmp_path / "pipeline")
    (source / "scheduler/scheduler_config.json").write_text('{"prediction_type": "v_pred')
    with pytest.raises(ValueError, match="JSON"):
        untrained(random_images(2), tmp_path / "run", source)
