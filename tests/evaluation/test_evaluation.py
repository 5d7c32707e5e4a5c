# ruff: noqa: F811
import json
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image

import dvdp
from dvdp.cli import main
from image_files import png, write_files, write_tar
from small_runs import (
    assert_same_state,
    random_images,
    saved_steps,
    torchrun,
    train_arguments,
    train_small,
    write_classes,
)
from tiny_features import dinov2, feature_cache, saved_dinov2  # noqa: F401

SCORES = ("frechet", "kid", "kid_error", "precision", "recall")
IMAGES = random_images(12)


def numbers(scores):
    return pytest.approx([scores[name] for name in SCORES], rel=1e-3, abs=1e-5)


def same(scores, other):
    return [scores[name] for name in SCORES] == numbers(other)


def evaluations(run):
    return [json.loads(line) for line in (run / "evaluations.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train_small(write_classes(folder / "data", 12), folder / "run", steps=5, lr=0.02)
    return folder


@pytest.fixture
def command(trained, dinov2, monkeypatch, capsys):
    monkeypatch.chdir(trained)

    def run(line, status=0):
        capsys.readouterr()
        assert main(["eval", "--features", dinov2, *line.split()]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in line else out

    return run


def test_a_set_against_itself_gives_zero_and_names_its_protocol(command, dinov2):
    scores = command("data data --json")
    assert (scores["frechet"], scores["kid"]) == pytest.approx((0, 0), abs=1e-6)
    assert (scores["samples"], scores["reference"], scores["size"]) == (12, 12, [8, 8])
    text = command("data data --count 5 --reference-count 7")
    for words in (dinov2, "from 8×8, bicubic", "224×224", "5 samples, 7 reference", "(not FID)"):
        assert words in text


def test_a_run_scores_as_its_written_samples_do(command, tmp_path):
    options = "--count 9 --seed 3 --guidance 2 --sampler ddim --steps 5 --spacing quadratic"
    assert main(f"sample run --out {tmp_path}/png --npz {tmp_path}/a.npz {options}".split()) == 0
    scores = command(f"run data --json --batch-size 4 {options}")
    assert scores["frechet"] > 0.01
    assert scores["sampling"] == {
        "sampler": "ddim",
        "steps": 5,
        "seed": 3,
        "guidance": 2,
        "grid": "quadratic",
    }
    for written in ("png", "a.npz"):
        assert same(command(f"{tmp_path}/{written} data --json"), scores)
    raw = command(f"run data --json --no-ema {options}")
    assert not same(raw, scores)
    assert raw["sampling"] == scores["sampling"] | {"ema": False}
    checkpoint = command("run/checkpoints/step-00000005.safetensors data --json")
    assert (checkpoint["samples"], checkpoint["step"], checkpoint["sampling"]["steps"]) == (
        12,
        5,
        4,
    )


def test_every_form_of_the_same_images_scores_alike(dinov2, tmp_path):
    grey, other = random_images(6, 8, 12), random_images(6, 8, 12, 3, seed=1)
    rgb = np.repeat(grey[..., None], 3, 3)
    ink = np.concatenate([0 * rgb, 255 - grey[..., None]], 3)
    (tmp_path / "files").mkdir()
    (tmp_path / "files/0 empty.png").touch()
    for index, image in enumerate(grey):
        picture = Image.fromarray(np.rot90(image) if index % 2 else image)
        exif = Image.Exif()
        exif[0x0112] = 6 if index % 2 else 1
        picture.save(tmp_path / f"files/{index}.png", exif=exif)
    archive = shutil.make_archive(tmp_path / "files", "zip", tmp_path / "files")
    np.save(tmp_path / "wide.npy", rgb / 255 * 6 - 3)
    tensor = torch.tensor(rgb / 127.5 - 1, requires_grad=True).permute(0, 3, 1, 2)
    expected = dvdp.evaluate(rgb, other, features=dinov2)
    for form in (grey, ink, tensor, list(tensor), tmp_path / "files", archive):
        assert same(dvdp.evaluate(form, other, features=dinov2), expected)
    wide = dvdp.evaluate(tmp_path / "wide.npy", other, features=dinov2, value_range=(-3, 3))
    assert same(wide, expected)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 1), (np.uint16, 4095), (np.float32, 200)])
def test_a_reference_is_read_with_its_range_and_the_samples_with_theirs(
    dinov2, tmp_path, dtype, white
):
    masks = random_images(6, 8, 8) % 2
    data, clean = masks.astype(dtype) * dtype(white), masks * 255
    files = write_files(tmp_path / "files", data, ".tif")
    run = train_small(data, tmp_path / "run", steps=1, value_range=(0, white))
    expected = dvdp.evaluate(run, masks * 1.0, features=dinov2, value_range=(0, 1))
    for reference in (data, files, list(data), *[clean] * (white != 200)):
        assert same(dvdp.evaluate(run, reference, features=dinov2), expected)
    for sets in ((clean, data), (files, clean), (data, files)):
        scores = dvdp.evaluate(*sets, features=dinov2, value_range=(0, white))
        assert scores["frechet"] == pytest.approx(0, abs=1e-4)


def test_the_reference_takes_the_size_of_the_samples(dinov2, tmp_path):
    for index, image in enumerate(random_images(5, 30, 20, 3)):
        Image.fromarray(image[index:]).save(tmp_path / f"{index}.png")
    assert dvdp.evaluate(IMAGES, tmp_path, features=dinov2)["size"] == [8, 8]
    assert dvdp.evaluate(tmp_path, IMAGES, features=dinov2)["size"] == [224, 224]
    assert dvdp.evaluate(tmp_path, IMAGES, features=dinov2, size="16x12")["size"] == [16, 12]


def test_a_count_draws_from_the_whole_of_a_sorted_set(dinov2):
    halves = np.concatenate([random_images(60) // 8, 255 - random_images(60) // 8])
    some, head = (
        dvdp.evaluate(s, halves, features=dinov2, count=40) for s in (halves, halves[:40])
    )
    assert some["frechet"] < head["frechet"] / 10


def test_the_bound_of_a_run(command, trained, tmp_path):
    line = "run data --bound --bound-steps 6 --features none"
    scores = command(f"{line} --json --batch-size 5")
    run = dvdp.load_run("run", device="cpu")
    files = sorted((trained / "data").glob("*/*.png"))
    images = torch.tensor(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
    labels = torch.arange(12) // 6
    bound = dvdp.variational_bound(run.process, run.model, images, steps=6, labels=labels)
    assert scores["bits_per_dim"] == pytest.approx(bound.total.mean().item(), rel=1e-4)
    assert scores["bits_per_dim_error"] == pytest.approx(
        bound.total.std().item() / 12**0.5, rel=1e-3
    )
    assert scores["bound"]["turning_points"] == pytest.approx([bound.turning_points.mean().item()])
    assert "frechet" not in scores
    assert "on 1 images, given their class" in command(f"{line} --bound-count 1")
    both = dvdp.evaluate(run, images, features=None, bound=True, bound_steps=6)
    bound = dvdp.variational_bound(run.process, run.model, images, steps=6)
    assert both["bits_per_dim"] == pytest.approx(bound.total.mean().item(), rel=1e-4)
    assert {"frechet", "bits_per_dim"} < command("run data --bound --bound-steps 6 --json").keys()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nowhere data", "no such file or folder"),
        ("data nowhere", "no such file or folder"),
        ("data run", "not a folder of images"),
        ("data data --count 3", "at least 4 images"),
        ("data data --bound", "bound needs a run"),
        ("data data --steps 3", "steps needs a run"),
        ("run data --size 16", "the run makes images of size"),
        ("run data --sampler euler", "sampler must be one of"),
        ("run data --features none", "nothing to measure"),
        ("TMP/few.npy data", "at least 4 images"),
        ("TMP/five.npy data", "5 channels"),
        ("TMP/cut.npz data", "damaged"),
        ("run TMP/five.npy --bound", "models images of shape"),
    ],
)
def test_mistakes_are_named_before_any_features_are_made(
    command, tmp_path, feature_cache, line, message
):
    np.save(tmp_path / "few.npy", IMAGES[:3])
    np.save(tmp_path / "five.npy", random_images(5, 8, 8, 5))
    (tmp_path / "cut.npz").write_bytes(b"PK\3\4")
    assert message in command(line.replace("TMP", str(tmp_path)), status=1).splitlines()[-1]
    assert not feature_cache.exists()


def test_training_logs_what_eval_gives_and_is_not_changed_by_it(dinov2, tmp_path):
    evaluated = {"eval_every": 2, "eval_count": 6, "eval_features": dinov2}
    train_small(IMAGES, tmp_path / "plain", steps=5, dropout=0.1)
    train_small(IMAGES, tmp_path / "run", steps=5, dropout=0.1, checkpoint_every=3, **evaluated)
    assert_same_state(tmp_path / "plain", tmp_path / "run")
    rows = evaluations(tmp_path / "run")
    assert [row["step"] for row in rows] == [2, 4, 5]
    options = {"features": dinov2, "count": 6, "reference_count": 6, "device": "cpu"}
    assert same(rows[-1], dvdp.evaluate(tmp_path / "run", IMAGES, **options))

    (tmp_path / "run/checkpoints/step-00000005.safetensors").unlink()
    np.save(tmp_path / "held.npy", held := random_images(5, 16, 16, 3, seed=1))
    dvdp.train(IMAGES, tmp_path / "run", steps=4, resume=True, eval_data=tmp_path / "held.npy")
    rows = evaluations(tmp_path / "run")
    assert [(row["step"], row["reference"]) for row in rows] == [(2, 6), (4, 5)]
    assert same(rows[-1], dvdp.evaluate(tmp_path / "run", held, **options))


def test_a_latent_run_is_judged_on_its_pixels(dinov2, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "block_out_channels": [4, 4]}
    vae = diffusers.AutoencoderKL(
        up_block_types=["UpDecoderBlock2D"] * 2, norm_num_groups=2, **blocks
    )
    vae.save_pretrained(tmp_path / "vae")
    settings = {"eval_every": 1, "eval_count": 12, "eval_features": dinov2, "vae": tmp_path / "vae"}
    run = train_small(IMAGES, tmp_path / "run", steps=1, **settings)
    assert same(evaluations(tmp_path / "run")[0], dvdp.evaluate(run, IMAGES, features=dinov2))
    with pytest.raises(ValueError, match="latent run has no bound"):
        dvdp.evaluate(run, IMAGES, features=None, bound=True)


def test_bad_features_stop_training_before_it_starts(dinov2, tmp_path):
    with pytest.raises(OSError, match="cannot load the features"):
        train_small(IMAGES, tmp_path / "run", steps=9, eval_every=5, eval_features=tmp_path)
    assert not (tmp_path / "run").exists()


def test_a_signal_cuts_an_evaluation_short_and_the_run_is_saved(dinov2, tmp_path, monkeypatch):
    sample = dvdp.Run.sample

    def interrupted(*given, **options):
        signal.raise_signal(signal.SIGINT)
        return sample(*given, **options)

    monkeypatch.setattr(dvdp.Run, "sample", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train_small(IMAGES, tmp_path, steps=9, eval_every=2, eval_features=dinov2)
    assert saved_steps(tmp_path) == [3]
    assert not (tmp_path / "evaluations.jsonl").exists()


def test_two_ranks_train_through_an_evaluation(dinov2, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    np.save(tmp_path / "data.npy", IMAGES)
    settings = {"steps": 3, "eval_every": 2, "eval_count": 4, "eval_features": dinov2}
    torchrun("-m", "dvdp", *train_arguments(tmp_path / "data.npy", tmp_path / "run", **settings))
    assert [row["step"] for row in evaluations(tmp_path / "run")] == [2, 3]
    assert len(list((tmp_path / "dvdp/features").iterdir())) == 1


@pytest.mark.gpu
def test_a_gpu_gives_the_scores_of_the_cpu(trained, dinov2):
    options = {"features": dinov2, "bound": True, "bound_steps": 6, "precision": "fp32"}
    gpu, cpu = (
        dvdp.evaluate(trained / "run", trained / "data", device=device, **options)
        for device in ("cuda", "cpu")
    )
    for name in ("frechet", "kid_error", "bits_per_dim"):
        assert gpu[name] == pytest.approx(cpu[name], rel=0.02)


def test_the_reference_may_be_one_split_of_some_shards(command, tmp_path):
    for name, images in (("train", IMAGES[:6]), ("test", IMAGES[6:])):
        write_tar(
            tmp_path / f"shards/{name}.tar", {f"{n}.png": png(i) for n, i in enumerate(images)}
        )
    expected = command(f"data {write_files(tmp_path / 'test', IMAGES[6:])} --json")
    assert same(command(f"data {tmp_path / 'shards'} --split test --json"), expected)
