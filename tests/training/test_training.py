import json
import shutil
from dataclasses import fields

import numpy as np
import pytest
import torch
from PIL import Image

import dvdp
from small_runs import (
    assert_same_state,
    contents,
    latest_state,
    metrics,
    random_images,
    saved_steps,
    train_small,
    write_classes,
)


@pytest.fixture
def data(tmp_path):
    return write_classes(tmp_path / "data")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "bf16", "accumulation": 2, "activation_checkpointing": True},
        {"precision": "fp16", "lr_decay": "cosine", "decay_steps": 8, "cache_gb": 0},
    ],
    ids=["fp32", "bf16", "fp16"],
)
def test_extending_a_finished_run_equals_an_unbroken_one(data, tmp_path, settings):
    settings = settings | {"dropout": 0.2, "flip": True}
    train_small(data, tmp_path / "whole", steps=6, **settings)
    train_small(data, tmp_path / "parts", steps=3, **settings)
    halfway = latest_state(tmp_path / "parts")["model.head.weight"].clone()
    dvdp.train(data, tmp_path / "parts", steps=6, resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    assert not torch.equal(latest_state(tmp_path / "parts")["model.head.weight"], halfway)


def test_the_seed_decides_and_the_callers_generator_is_left_alone(data, tmp_path):
    before = torch.get_rng_state()
    for seed in (0, 1):
        train_small(data, tmp_path / str(seed), steps=1, seed=seed)
    assert torch.equal(torch.get_rng_state(), before)
    first, second = (latest_state(tmp_path / name)["model.stem.weight"] for name in "01")
    assert not torch.equal(first, second)


def test_it_learns_each_class_and_guidance_follows(tmp_path):
    images = np.repeat(np.array([40, 215], np.uint8), 64).reshape(2, 8, 8)
    np.savez(tmp_path / "a.npz", images=images, labels=["dark", "light"])
    settings = {"steps": 200, "batch_size": 16, "lr": 5e-3, "ema_decay": 0.9999}
    run = train_small(tmp_path / "a.npz", tmp_path / "run", **settings)
    # Without its warm-up, this average would still be the untrained network.
    means = run.sample(8, steps=20, guidance=1.5).mean((1, 2, 3))
    torch.testing.assert_close(means, torch.tensor([-0.69, 0.69] * 4), atol=0.2, rtol=0)


@pytest.mark.parametrize("count", [1, 3])
def test_fewer_images_than_a_batch(tmp_path, count):
    data = write_classes(tmp_path / "data", count, classes=[""])
    assert train_small(data, tmp_path / "run", steps=2, batch_size=8).step == 2
    assert metrics(tmp_path / "run")[0]["skipped"] == 0


def test_no_images_is_an_error_that_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match="no image files"):
        train_small(tmp_path, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 40, "turning_points": [300, 600], "multipliers": [1, 2, 4]}, "32 or 48"),
        ({"accumulation": 3}, "batch_size .* multiple"),
        ({"sampler": "euler"}, "sampler"),
        ({"sample_steps": 1}, "steps"),
        ({"ema_decay": 2}, "ema_decay"),
        ({"device": "abacus"}, "unknown device"),
        ({"device": "cuda:99"}, "no device cuda:99"),
    ],
)
def test_bad_settings_are_refused_before_the_data_is_read(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        train_small(tmp_path / "missing", tmp_path / "run", **settings)


def test_rectangles_with_many_channels(tmp_path):
    run = train_small(
        random_images(2, 5, 32, 48),
        tmp_path,
        steps=3,
        size="32x48",
        preview_every=9,
        turning_points=[300, 600],
        multipliers=[1, 1, 1],
        preview_count=1,
    )
    assert run.sample(1).shape == (1, 5, 32, 48)
    assert Image.open(tmp_path / "previews/step-00000003.png").size == (5 * 48, 32)


def test_options_override_the_file_and_the_run_stores_everything(data, tmp_path):
    (tmp_path / "a.toml").write_text("steps = 99\nlr = 0.125\n")
    train_small(data, tmp_path / "run", config=tmp_path / "a.toml", steps=1)
    stored = json.loads((tmp_path / "run/run.json").read_text())["config"]
    assert (stored["steps"], stored["lr"], stored["prediction"]) == (1, 0.125, "v")
    assert list(stored) == [setting.name for setting in fields(dvdp.TrainConfig)]


def test_a_run_is_not_overwritten(data, tmp_path):
    train_small(data, run := tmp_path / "run", steps=2)
    before = contents(run)
    with pytest.raises(FileExistsError, match="--resume"):
        train_small(data, run, steps=4)
    with pytest.raises(ValueError, match="width cannot change"):
        train_small(data, run, steps=4, width=16, resume=True)
    assert train_small(data, run, steps=1, resume=True).step == 2
    assert contents(run) == before


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_of_other_files_is_not_overwritten(data, tmp_path, resume):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(FileExistsError, match=r"metrics\.jsonl"):
        train_small(data, tmp_path, steps=1, resume=resume)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_resuming_follows_moved_data_and_asks_about_changed_data(data, tmp_path):
    train_small(data, run := tmp_path / "run", steps=1, resume=True)
    moved = shutil.move(data, tmp_path / "moved")
    train_small(moved, run, steps=2, resume=True)
    (moved / "cat/0.png").unlink()
    with pytest.raises(ValueError, match="--new-data"):
        train_small(moved, run, steps=3, resume=True)
    train_small(moved, run, steps=3, resume=True, new_data=True)
    (moved / "cat").rename(moved / "lion")
    with pytest.raises(ValueError, match="classes differ"):
        train_small(moved, run, steps=4, resume=True, new_data=True)
    assert saved_steps(run) == [1, 2, 3]


def test_a_run_among_the_images_does_not_train_on_its_previews(data):
    train_small(data, data / "run", steps=1, preview_every=1)
    assert train_small(data, data / "run", steps=2, resume=True).classes == ("cat", "dog")
