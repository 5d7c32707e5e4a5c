import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import dvdp
from dvdp.cli import main
from dvdp.cli.sample import Outputs, generate
from dvdp.common.ranks import Ranks
from dvdp.data.units import Units
from small_runs import contents, read_pngs, train_small, write_classes


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    train_small(write_classes(folder / "data"), folder / "run", steps=12, lr=0.02)
    return folder / "run"


@pytest.fixture
def sample(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda options: main(["sample", str(run), "--device", "cpu", *options.split()])


def assert_same_pictures(images, others):
    """A network's rounding depends on the batch size, and may tip a byte."""
    np.testing.assert_allclose(images.astype(int), others, atol=1, rtol=0)


def test_an_image_depends_on_its_seed_and_number_alone(sample, tmp_path):
    for batch in (1, 3, 7):
        torch.manual_seed(batch)
        assert sample(f"--out {batch} --count 7 --seed 5 --batch-size {batch}") == 0
    assert sample("--out parts --count 4 --seed 5") == 0
    assert sample("--out parts --count 3 --seed 5 --first 4") == 0
    assert sample("--out other --count 7 --seed 6") == 0
    images = read_pngs(tmp_path / "7")
    assert len(list((tmp_path / "7").iterdir())) == 7
    assert len(np.unique(np.concatenate([images, read_pngs(tmp_path / "other")]), axis=0)) == 14
    for name in ("1", "3", "parts"):
        assert_same_pictures(read_pngs(tmp_path / name), images)


@pytest.mark.parametrize("sampler", dvdp.SAMPLERS)
def test_the_command_gives_what_the_process_gives(run, sample, tmp_path, sampler):
    options = f"--sampler {sampler} --steps 6 --spacing quadratic --class dog --guidance 2.5"
    assert sample(f"--out a --count 2 --seed 3 {options}") == 0
    expected = dvdp.Process((500,), "v", "linear").sample(
        dvdp.Guided(dvdp.load_run(run, device="cpu").model, 2.5),
        (2, 3, 8, 8),
        sampler=sampler,
        steps=6,
        grid="quadratic",
        seed=3,
        labels=torch.tensor([1, 1]),
    )
    expected = ((expected.permute(0, 2, 3, 1) + 1) * 127.5).round().numpy()
    assert_same_pictures(read_pngs(tmp_path / "a"), expected)


def test_all_outputs_show_the_same_images(sample, tmp_path):
    assert (
        sample("--out a --grid g.png --npz x/a.npz --animation m.png --count 4 --batch-size 3") == 0
    )
    images, archive = read_pngs(tmp_path / "a"), np.load("x/a.npz")
    np.testing.assert_array_equal(archive["arr_0"], images)
    assert archive["arr_1"].tolist() == [0, 1, 0, 1]
    grid = np.asarray(Image.open("g.png"))
    np.testing.assert_array_equal(grid[10:, :8], images[2])
    frames = [np.array(frame) for frame in ImageSequence.Iterator(Image.open("m.png"))]
    assert len(frames) == 5
    assert (frames[0][:8:2] == frames[0][1:8:2]).all()  # The first stage has half the side.
    assert_same_pictures(frames[-1], grid)


def test_the_run_alone_is_enough(sample, tmp_path):
    assert sample("") == 0
    assert read_pngs(tmp_path / "samples").shape == (16, 8, 8, 3)


def test_no_file_is_destroyed_unasked(sample, tmp_path, capsys):
    assert sample("--out a --grid g.png --count 3") == 0
    (tmp_path / "a/000001.png").write_text("mine")
    before = contents(tmp_path)
    for options in ("--out a", "--out b --grid g.png", "--out a --overwrite --sampler euler"):
        assert sample(options) == 1
    assert "sample-000000.png exists" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_overwriting_removes_only_what_it_replaces(sample, tmp_path, capsys):
    assert sample("--out a --count 4") == 0
    assert sample("--out b --count 5 --seed 1") == 0
    old, new = read_pngs(tmp_path / "a"), read_pngs(tmp_path / "b")
    assert sample("--out a --first 2 --count 3 --seed 1 --overwrite") == 0
    assert_same_pictures(read_pngs(tmp_path / "a"), np.concatenate([old[:2], new[2:]]))
    assert "also holds 2 earlier samples" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("--npz file/a.npz", "cannot write to file"),
        ("--npz /proc/a.npz", "cannot write to /proc"),
        ("--npz a.npz --count 1000", "GB is free"),
        ("--npz b --grid b/g.png", "same path"),
        ("--grid g.xbm", "use .png"),
    ],
)
def test_an_output_that_cannot_work_costs_no_earlier_sample(
    sample, tmp_path, capsys, monkeypatch, output, message
):
    assert sample("--out a --count 2") == 0
    (tmp_path / "file").touch()
    before = contents(tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10**5))
    assert sample(f"--out a --seed 1 --batch-size 2 --overwrite {output}") == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_images_that_no_output_shows_are_not_sampled(sample, capsys):
    assert sample("--grid g.png --count 10000000 --steps 2") == 0
    assert "wrote 256 images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out a --class bird", "unknown class 'bird'; the run has cat, dog"),
        ("--out a --steps 1", "steps"),
        ("--out a --first -1", "first must be at least 0"),
        ("--grid g.txt", "suffix such as .png"),
        ("--animation m.mp4", ".gif"),
    ],
)
def test_bad_options_write_nothing(sample, tmp_path, capsys, options, message):
    assert sample(options) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_fifty_thousand_images_are_not_held_in_memory(tmp_path):
    def numbered(count, first, **options):
        levels = torch.arange(first, first + count) % 256 / 127.5 - 1
        return levels.view(-1, 1, 1, 1).expand(-1, 3, 16, 16)

    run = SimpleNamespace(
        conditioning={}, units=Units(), sample=numbered, labels_of=lambda *_: None, step=0
    )
    tracemalloc.start()
    try:
        generate(
            run, Outputs(npz=tmp_path / "a.npz"), Ranks(torch.device("cpu")), range(50_000), 300
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    images = np.load(tmp_path / "a.npz")["arr_0"]
    assert images.shape == (50_000, 16, 16, 3)
    np.testing.assert_array_equal(images[:, 3, 3, 1], np.arange(50_000) % 256)
    assert peak < images.nbytes / 10


def test_scientific_data_is_written_in_its_own_units(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    heights = np.random.default_rng(0).uniform(500, 900, (4, 8, 8)).astype(np.float32)
    run = train_small(heights, tmp_path / "run", steps=1, value_range=(400, 1000))
    expected = 700 + 300 * run.sample(2).numpy()[:, 0]
    line = f"sample {tmp_path}/run --count 2 --overwrite --npz {tmp_path}/a.npz --out {tmp_path}"
    assert not main([*line.split(), "--grid", str(tmp_path / "grid.jpg")])
    np.testing.assert_allclose(np.load(tmp_path / "a.npz")["arr_0"][..., 0], expected, rtol=1e-6)
    np.testing.assert_allclose(tifffile.imread(tmp_path / "sample-000001.tif"), expected[1], 1e-6)
    assert not main([*line.split(), "--units", "8bit"])
    assert np.load(tmp_path / "a.npz")["arr_0"].dtype == read_pngs(tmp_path).dtype == np.uint8
