import shutil

import pytest
import torch

import dvdp
from small_runs import (
    checkpoint_paths,
    contents,
    metrics,
    random_images,
    saved_steps,
    train_small,
    write_classes,
)

IMAGES = random_images(3)


class Failing(torch.nn.Conv2d):
    def __init__(self, good_calls, error):
        super().__init__(3, 3, 1)
        self.good_calls, self.error = good_calls, error

    def forward(self, u, t):
        self.good_calls -= 1
        if self.good_calls < 0:
            raise self.error
        return super().forward(u)


@pytest.fixture
def run(tmp_path):
    train_small(IMAGES, tmp_path / "run", steps=2, preview_every=2, preview_count=1)
    return tmp_path / "run"


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("loss", ["missing", "emptied", "dangling", "with run.json"])
def test_a_run_that_lost_its_checkpoints_does_not_start_again(run, tmp_path, loss, resume):
    if loss == "emptied":
        checkpoint_paths(run)[0].unlink()
    else:
        shutil.rmtree(run / "checkpoints")
    if loss == "dangling":
        (run / "checkpoints").symlink_to(tmp_path / "unmounted")
    if loss == "with run.json":
        (run / "run.json").unlink()
    before = contents(run)
    with pytest.raises(FileNotFoundError, match=r"no checkpoint in|unmounted, which is missing"):
        train_small(IMAGES, run, steps=3, resume=resume)
    assert contents(run) == before


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_died_before_its_first_checkpoint_starts_again(tmp_path, resume):
    with pytest.raises(RuntimeError):
        train_small(IMAGES, tmp_path, model=Failing(3, RuntimeError), steps=9, log_every=1)
    assert len(metrics(tmp_path)) == 3
    train_small(IMAGES, tmp_path, model=Failing(9, None), steps=2, log_every=1, resume=resume)
    assert [row["step"] for row in metrics(tmp_path)] == [1, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"turning_points": [300]}, r"turning_points is \(300,\), not \(500,\)"),
        ({"prediction": "eps"}, "prediction"),
        ({"head_channels": 4}, "head_channels"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(run, tmp_path, settings, message):
    train_small(IMAGES, tmp_path / "other", steps=3, **settings)
    shutil.copy(checkpoint_paths(tmp_path / "other")[0], run / "checkpoints")
    before = contents(run)
    with pytest.raises(ValueError, match=message):
        dvdp.train(IMAGES, run, steps=5, resume=True)
    assert contents(run) == before


def test_a_checkpoint_of_other_data_needs_new_data(run, tmp_path):
    train_small(random_images(4), tmp_path / "other", steps=3)
    shutil.copy(checkpoint_paths(tmp_path / "other")[0], run / "checkpoints")
    with pytest.raises(ValueError, match="--new-data"):
        dvdp.train(IMAGES, run, steps=5, resume=True)


def test_a_network_that_only_has_the_same_shapes_is_refused(tmp_path):
    def unet(**more):
        return dvdp.UNet(dvdp.UNetConfig(width=8, multipliers=(1, 2), **more))

    train_small(IMAGES, tmp_path, model=unet(head_channels=4), steps=1)
    with pytest.raises(ValueError, match="head_channels is 8, not 4"):
        dvdp.train(IMAGES, tmp_path, model=unet(head_channels=8), steps=2, resume=True)


def test_a_changed_network_does_not_resume_as_the_stock_one(tmp_path):
    changed, stock = (dvdp.UNet(dvdp.UNetConfig(width=8, multipliers=(1, 2))) for _ in range(2))
    changed.stem.padding_mode = "circular"
    train_small(IMAGES, tmp_path, model=changed, steps=1)
    with pytest.raises(ValueError, match="padding_mode"):
        dvdp.train(IMAGES, tmp_path, model=stock, steps=2, resume=True)
    assert dvdp.train(IMAGES, tmp_path, model=changed, steps=2, resume=True).step == 2


def test_a_checkpoint_under_a_later_name_is_refused(run):
    shutil.copy(checkpoint_paths(run)[0], run / "checkpoints/step-00000900.safetensors")
    with pytest.raises(ValueError, match="holds step 2"):
        dvdp.train(IMAGES, run, steps=5, resume=True)


@pytest.mark.parametrize("out", ["notes", "new/runs/first", "data/run"])
@pytest.mark.parametrize(
    "settings",
    [
        {"conditional": True},
        {"model": Failing(0, None), "activation_checkpointing": True},
        {"model": Failing(0, ValueError)},
    ],
    ids=["by the data", "by the network", "in the first step"],
)
def test_a_refused_start_leaves_no_trace(tmp_path, out, settings):
    data = write_classes(tmp_path / "data", classes=[""])
    (tmp_path / "notes").mkdir()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError):  # noqa: PT011
        train_small(data, tmp_path / out, steps=1, **settings)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("out", ["data", "data/cat", "link"])
def test_a_run_cannot_take_a_folder_of_its_images(tmp_path, out):
    data = write_classes(tmp_path / "data")
    (tmp_path / "link").symlink_to(data / "dog")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="a folder of its own"):
        train_small(data, tmp_path / out, steps=1, resume=True)
    assert contents(tmp_path) == before


def test_settings_that_fail_at_once_are_not_stored(tmp_path):
    train_small(IMAGES, tmp_path, model=Failing(9, None), steps=1)
    before, model = contents(tmp_path), Failing(0, torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError):
        dvdp.train(IMAGES, tmp_path, model=model, steps=2, batch_size=64, resume=True)
    assert contents(tmp_path) == before
    assert saved_steps(tmp_path) == [1]
