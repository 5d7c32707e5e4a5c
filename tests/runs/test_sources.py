"""Everything that we write, and diffusers' pipelines, open as runs."""

import json
import re
import shutil
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch.testing import assert_close

pytest.importorskip("diffusers")

import diffusers

import dvdp
from dvdp.cli import main
from dvdp.runs import hub
from dvdp.runs.sources import holds_model
from graph_stand_in import TORCH_VERSIONS, stand_in
from small_runs import checkpoint_paths, contents, random_images, start, train_small, write_classes
from tiny_diffusers import seeded, tiny_unet, tiny_vae

TRAINING = {"steps": 3, "lr": 0.02}
KINDS = {
    "plain": {},
    "flow": {"noise_schedule": "flow", "shift": 2, "blocks": [1, 2], "label_dropout": 0},
    "table": {"noise_schedule": np.linspace(1e-3, 0.03, 1000), "turning_points": []},
    "diffusers": {"noise_schedule": "edm"},
    "latent": {"size": 16, "noise_schedule": "scaled_linear", "beta_end": 0.0195},
}


@pytest.fixture(scope="module", params=KINDS)
def home(request, tmp_path_factory):
    """A run, and both of its exports."""
    home, settings = tmp_path_factory.mktemp("private"), TRAINING | KINDS[request.param]
    if request.param == "diffusers":
        tiny_unet(8).save_pretrained(home / "unet")
        settings["pretrained"] = home / "unet"
    if request.param == "latent":
        tiny_vae().save_pretrained(home / "vae")
        settings["vae"] = home / "vae"
    data = write_classes(home / "data", classes=('a "é" ```', "猫"))
    train_small(data, home / "run", val_data=data, **settings)
    assert not main(["export", str(home / "run"), "--out", str(home / "pipeline")])
    assert not main(["export", str(home / "run"), "--out", str(home / "small"), "--weights-only"])
    return home


@pytest.mark.parametrize("export", ["pipeline", "small"])
def test_an_export_gives_the_runs_images_and_holds_no_path(home, export):
    run, exported = (dvdp.load_run(home / name, device="cpu") for name in ("run", export))
    assert (exported.process, exported.classes, exported.step) == (run.process, run.classes, 3)
    assert torch.equal(exported.sample(3), run.sample(3))
    assert holds_model(home / export)
    for content in contents(home / "pipeline").values(), [(home / "small").read_bytes()]:
        assert not any(b"private" in each for each in content)
    with pytest.raises(ValueError, match=r"only the averaged|ema is for runs"):
        dvdp.load_run(home / export, ema=False)


def test_the_cards_examples_run(home, monkeypatch):
    monkeypatch.chdir(home)
    with safe_open("small", "pt") as file:
        cards = [json.loads(file.metadata()["dvdp"])["card"]]
        assert {name.partition(".")[0] for name in file.keys()} <= {"model", "file"}  # noqa: SIM118
    for card in [*cards, (home / "pipeline/README.md").read_text("utf-8")]:
        names = {}
        for code in re.findall(r"^```python\n(.*?)^```", card, re.DOTALL | re.MULTILINE):
            exec(code, names)
            assert len(names.pop("images")) == 4
        assert names["run"].step == 3


def test_a_pipeline_that_diffusers_saved_again_opens(home, tmp_path):
    from dvdp.diffusers import DVDPPipeline

    DVDPPipeline.from_pretrained(home / "pipeline").save_pretrained(tmp_path)
    for name in ("scheduler/scheduler_config.json", "unet/config.json", "model_index.json"):
        ours, theirs = (json.loads((f / name).read_bytes()) for f in (home / "pipeline", tmp_path))
        assert {key: v for key, v in ours.items() if key[0] != "_"}.items() <= theirs.items()
    again, run = (dvdp.load_run(path, device="cpu") for path in (tmp_path, home / "run"))
    assert torch.equal(again.sample(3), run.sample(3))


@pytest.fixture
def repositories(tmp_path, monkeypatch):
    """A stand-in for the Hub, which serves the folders in the one that this returns."""

    def snapshot_download(name, allow_patterns):
        if not (root := tmp_path / "hub" / name).is_dir():
            raise OSError("404 Client Error")
        for path in contents(root):
            if any(fnmatch(str(file := path.relative_to(root)), p) for p in allow_patterns):
                (tmp_path / "cache" / name / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, tmp_path / "cache" / name / file)
        return tmp_path / "cache" / name

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    hub.download.cache_clear()
    return tmp_path / "hub"


def test_what_we_write_opens_by_its_hub_name(repositories):
    run = train_small(random_images(4), repositories / "lab/run", **TRAINING)
    run.export(repositories / "lab/pipeline")
    run.export(repositories / "lab/weights/model.safetensors", weights_only=True)
    for name in ("lab/run", "lab/pipeline", "lab/weights"):
        assert torch.equal(dvdp.load_run(name, device="cpu").sample(2), run.sample(2))
    with pytest.raises(FileNotFoundError, match="lab/typo does not exist here, or on the Hub"):
        dvdp.load_run("lab/typo")
    shutil.copytree(repositories / "lab/run", "runs/first")
    assert not any(map(holds_model, ["runs/frist", "out/samples.npz", "a/b/c", "images", "data/*"]))


def test_weights_overwrite_nothing_and_cannot_be_resumed(tmp_path):
    run = train_small(images := random_images(4), tmp_path, steps=1)
    (checkpoint,) = checkpoint_paths(tmp_path)
    with pytest.raises(FileExistsError):
        run.export(checkpoint, weights_only=True)
    run.export(small := checkpoint.with_stem("step-00000002"), weights_only=True)
    assert small.stat().st_size < checkpoint.stat().st_size / 3.5
    with pytest.raises(ValueError, match="use it as --pretrained"):
        dvdp.train(images, tmp_path, steps=3, resume=True)


def test_exporting_and_opening_our_unet_needs_no_diffusers(tmp_path):
    train_small(random_images(4), tmp_path / "run", steps=1)
    script = (
        "import sys; sys.modules['diffusers'] = None; from dvdp.cli import main; "
        "sys.exit(main('export run --out out'.split()) or main('sample out --count 1'.split()))"
    )
    assert start([script], ("-c",), cwd=tmp_path).wait() == 0


@pytest.mark.parametrize(
    "options",
    [{}, {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}],
    ids=["ddpm", "cosine"],
)
def test_a_stock_pipeline_samples_as_diffusers_does(options, tmp_path):
    scheduler = diffusers.DDIMScheduler(clip_sample=False, timestep_spacing="trailing", **options)
    diffusers.DDPMPipeline(unet := tiny_unet(8), scheduler).save_pretrained(tmp_path)
    run = dvdp.load_run(tmp_path, device="cpu")
    assert run.process.turning_points == ()
    x = noise = torch.randn(2, 3, 8, 8, generator=seeded())
    scheduler.set_timesteps(10)
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(unet(x, t).sample, t, x).prev_sample
    found = run.sample(2, sampler="ddim", steps=10, noise=noise, clip=False)
    assert_close(found, x, rtol=0, atol=1e-4 * x.abs().max())


def test_a_stock_unet_samples_and_trains_from_graphs(tmp_path):
    diffusers.DDPMPipeline(tiny_unet(8), diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    run = dvdp.load_run(tmp_path, device="cpu")
    expected = run.sample(2, steps=6)
    with stand_in(TORCH_VERSIONS[-1]) as device:
        assert_close(run.sample(2, steps=6), expected, atol=1e-3, rtol=0)
        assert (sampled := device.replays) > 0
        step = dvdp.TrainStep(run.model, run.process)
        for _ in range(4):
            assert step(expected, None, 0, 1e-3)[0].isfinite()
        assert device.replays > sampled


def test_the_commands_take_a_stock_pipeline(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    diffusers.DDPMPipeline(tiny_unet(8), diffusers.DDPMScheduler()).save_pretrained("ddpm")
    assert not main("sample ddpm --npz a.npz --count 4 --steps 2".split())  # noqa: SIM905
    assert np.load("a.npz")["arr_0"].shape == (4, 8, 8, 3)
    assert not main("eval ddpm a.npz --features none --bound --bound-steps 4 --json".split())  # noqa: SIM905
    assert json.loads(capsys.readouterr().out)["bits_per_dim"] > 0


def test_what_cannot_be_sampled_says_why(tmp_path):
    tiny_unet().save_pretrained(tmp_path / "unet")
    tiny_vae().save_pretrained(tmp_path / "vae")
    scheduler = diffusers.DDPMScheduler(beta_schedule="sigmoid")
    diffusers.DDPMPipeline(tiny_unet(), scheduler).save_pretrained(tmp_path / "sigmoid")
    for name, message in ("unet", "no scheduler"), ("vae", "AutoencoderKL"), ("sigmoid", "sigmoid"):
        with pytest.raises(ValueError, match=message):
            dvdp.load_run(tmp_path / name)


@pytest.mark.network
def test_the_real_ddpm_draws_pictures():
    images = dvdp.load_run("google/ddpm-cifar10-32", device="cpu").sample(2, steps=8)
    assert images.shape == (2, 3, 32, 32)
    assert images.diff().std() < 0.3  # Noise has 1.
