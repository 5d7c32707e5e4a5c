import json
import random
import resource
import shutil
import signal
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import dvdp
from dvdp.runs import checksums
from small_runs import (
    assert_same_state,
    checkpoint_paths,
    latest_state,
    metrics,
    random_images,
    saved_steps,
    train_small,
    write_classes,
)

IMAGES = random_images(3)
# One run of each released format. They stand for users' runs, so they are never written anew.
STORED_RUNS = sorted((Path(__file__).parents[1] / "stored_runs").iterdir())
STORED_EXPORTS = sorted((Path(__file__).parents[1] / "stored_exports").iterdir())


@pytest.mark.parametrize("stored", STORED_RUNS, ids=lambda path: path.name)
def test_a_released_run_gives_the_same_samples(stored):
    images = dvdp.load_run(stored, device="cpu").sample(4, seed=1, guidance=2)
    np.testing.assert_allclose(images, np.load(stored / "samples.npy"), atol=1e-3)


@pytest.mark.parametrize("stored", STORED_RUNS, ids=lambda path: path.name)
def test_a_released_run_resumes(stored, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    dvdp.train(run / "data.npz", run, steps=saved_steps(run)[-1] + 20, resume=True)
    before, after = metrics(run)[-2:]
    assert after["loss"] == pytest.approx(before["loss"], rel=0.3)


@pytest.mark.parametrize("stored", STORED_EXPORTS, ids=lambda path: path.name)
def test_a_released_export_gives_its_runs_samples(stored):
    images = dvdp.load_run(stored, device="cpu").sample(4, seed=1, guidance=2)
    run = STORED_RUNS[0].with_name(stored.stem.removesuffix("-pipeline"))
    np.testing.assert_allclose(images, np.load(run / "samples.npy"), atol=1e-3)


def test_a_checkpoint_loads_from_its_path_alone(tmp_path):
    data = write_classes(tmp_path / "data", classes=('a "é"', "猫"))
    run = train_small(data, tmp_path / "run", steps=3)
    assert "猫" in (tmp_path / "run/run.json").read_text("utf-8")
    alone = checkpoint_paths(tmp_path / "run")[0].rename(tmp_path / "model.safetensors")
    shutil.rmtree(tmp_path / "run")
    shutil.rmtree(data)
    loaded = dvdp.load_run(alone, device="cpu")
    assert (loaded.step, loaded.classes) == (3, ('a "é"', "猫"))
    assert torch.equal(loaded.sample(2), run.sample(2))


def test_averaged_weights_are_the_default(tmp_path):
    train_small(IMAGES, tmp_path, steps=3)
    state = latest_state(tmp_path)
    assert not torch.equal(state["ema.head.weight"], state["model.head.weight"])
    for prefix, options in (("ema", {}), ("model", {"ema": False})):
        model = dvdp.load_run(tmp_path, device="cpu", **options).model
        assert torch.equal(model.head.weight, state[f"{prefix}.head.weight"])


def test_only_the_last_few_are_kept_and_colleagues_can_read_them(tmp_path):
    (tmp_path / "plain").touch()
    train_small(IMAGES, tmp_path, steps=5, checkpoint_every=1)
    assert saved_steps(tmp_path) == [3, 4, 5]
    assert checkpoint_paths(tmp_path)[0].stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    train_small(IMAGES, tmp_path, steps=2, keep_checkpoints=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    half = checkpoint_paths(tmp_path)[0].stat().st_size // 2
    resource.setrlimit(resource.RLIMIT_FSIZE, (half, limits[1]))
    try:
        with pytest.raises(OSError, match="earlier checkpoints are intact"):
            dvdp.train(IMAGES, tmp_path, steps=4, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [
        "step-00000002.safetensors"
    ]
    assert dvdp.load_run(tmp_path).step == 2


def test_a_half_copied_checkpoint_gives_way_to_the_one_before(tmp_path, capsys):
    train_small(IMAGES, tmp_path / "a", steps=4, checkpoint_every=2)
    newest = checkpoint_paths(shutil.copytree(tmp_path / "a", tmp_path / "b"))[-1]
    newest.write_bytes(newest.read_bytes()[:-100])
    assert dvdp.load_run(tmp_path / "b").step == 2
    assert f"{newest} is damaged" in capsys.readouterr().err
    dvdp.train(IMAGES, tmp_path / "b", resume=True)
    assert_same_state(tmp_path / "a", tmp_path / "b")


def zero_the_tail(path, count):
    path.write_bytes(path.read_bytes()[:-count] + bytes(count))


def test_a_zeroed_tail_gives_way_to_the_checkpoint_before(tmp_path, capsys):
    train_small(IMAGES, tmp_path / "a", steps=4, checkpoint_every=2)
    newest = checkpoint_paths(shutil.copytree(tmp_path / "a", tmp_path / "b"))[-1]
    zero_the_tail(newest, 100)
    with pytest.raises(ValueError, match="fails its checksum"):
        dvdp.load_run(newest)
    assert dvdp.load_run(tmp_path / "b").step == 2
    assert f"{newest} is damaged" in capsys.readouterr().err
    dvdp.train(IMAGES, tmp_path / "b", resume=True)
    assert_same_state(tmp_path / "a", tmp_path / "b")


def test_a_flipped_bit_is_found_or_harmless(tmp_path):
    run = train_small(IMAGES, tmp_path, steps=1)
    sound, rng = checkpoint_paths(tmp_path)[0].read_bytes(), random.Random(0)
    places = [rng.randrange(end) for end in (len(sound), 40_000) for _ in range(30)]
    for place in {*places, sound.index(b"0.01") + 2}:
        damaged = bytearray(sound)
        damaged[place] ^= 1
        (path := tmp_path / f"{place}.safetensors").write_bytes(damaged)
        try:
            loaded = dvdp.load_run(path, device="cpu")
        except ValueError:
            continue
        assert torch.equal(loaded.sample(1), run.sample(1))


@pytest.mark.parametrize("stored", STORED_RUNS[:2], ids=lambda path: path.name)
@pytest.mark.parametrize("count", [4096, 100_000])
def test_a_zeroed_tail_is_found_without_checksums(stored, tmp_path, count):
    path = Path(shutil.copy(checkpoint_paths(stored)[0], tmp_path))
    zero_the_tail(path, count)
    with pytest.raises(ValueError, match="zeroed"):
        dvdp.load_run(path)


def test_checksums_are_as_documented_and_survive_dropping_the_optimiser(tmp_path):
    model = dvdp.UNet(dvdp.UNetConfig(width=8, multipliers=(1, 2)))
    model.register_buffer("empty", torch.zeros(0, 3))
    model.register_buffer("flag", torch.tensor(True))
    train_small(IMAGES, tmp_path, model=model, steps=1)
    with safe_open(checkpoint_paths(tmp_path)[0], "pt") as file:
        metadata = file.metadata()
    state, sums = latest_state(tmp_path), json.loads(metadata["crc32"])
    assert sums.pop("dvdp") == zlib.crc32(metadata["dvdp"].encode())
    assert sums == {name: zlib.crc32(tensor.numpy().tobytes()) for name, tensor in state.items()}
    weights = {name: tensor for name, tensor in state.items() if "exp_avg" not in name}
    save_file(weights, tmp_path / "small.safetensors", metadata)
    assert dvdp.load_run(tmp_path / "small.safetensors", model=model).step == 1


def test_only_sound_checkpoints_count_as_kept(tmp_path):
    train_small(IMAGES, tmp_path, steps=2)
    good = checkpoint_paths(tmp_path)[0]
    good.with_name("step-00000003.safetensors").write_bytes(good.read_bytes()[:100])
    zero_the_tail(shutil.copy(good, good.with_name("step-00000004.safetensors")), 100)
    dvdp.train(IMAGES, tmp_path, steps=6, checkpoint_every=5, resume=True)
    assert dvdp.load_run(good).step == 2
    dvdp.train(IMAGES, tmp_path, steps=7, resume=True)
    assert saved_steps(tmp_path) == [5, 6, 7]


def test_no_checkpoint_is_read_twice_or_read_back(tmp_path, monkeypatch):
    train_small(IMAGES, tmp_path / "a", steps=3, checkpoint_every=1)
    run, reads, inspect = shutil.copytree(tmp_path / "a", tmp_path / "b"), [], checksums._inspect
    monkeypatch.setattr(checksums, "_inspect", lambda f: reads.append(f.name) or inspect(f))
    dvdp.train(IMAGES, run, steps=9, log_every=1, resume=True)
    assert sorted(Path(name).stem[-1] for name in reads) == ["2", "3"]


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    train_small(IMAGES, tmp_path, steps=1)
    with safe_open(checkpoint_paths(tmp_path)[0], "pt") as file:
        description = json.loads(file.metadata()["dvdp"])
    later = {"dvdp": json.dumps(description | {"format": description["format"] + 1})}
    save_file({}, tmp_path / "checkpoints/step-00000002.safetensors", later)
    with pytest.raises(ValueError, match="upgrade"):
        dvdp.load_run(tmp_path)


def test_other_files_are_refused(tmp_path):
    torch.save({}, tmp_path / "pickled.pt")
    save_file({}, tmp_path / "other.safetensors")
    for name in ("pickled.pt", "other.safetensors"):
        with pytest.raises(ValueError, match="not a dvdp checkpoint"):
            dvdp.load_run(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="has no checkpoint"):
        dvdp.load_run(tmp_path)
