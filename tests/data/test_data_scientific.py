"""TIFF stacks, the data's own units, and random crops."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import dvdp
from dvdp.data.image_output import sample_suffix, save_values
from image_files import as_floats, opened, write_files, write_tar
from small_runs import assert_same_state, random_images, train_small

UNIT = np.random.default_rng(0).random((6, 8, 8, 5))
GRAY = np.rint(UNIT[..., 0] * 4095).astype(np.uint16)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"imagej": True, "metadata": {"axes": "ZYX"}},
        {"ome": True, "metadata": {"axes": "TYX"}},
        {"bigtiff": True},
        {"compression": "zlib"},
        {"metadata": None, "byteorder": ">"},
    ],
    ids=str,
)
def test_a_stacks_pages_are_images(options, tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", GRAY, **options)
    settings = {"value_range": (0, 4095), "size": 4}
    expected = as_floats(opened(write_files(tmp_path / "clean", GRAY), tmp_path, **settings))
    for cache_gb in (0, 1):
        found = opened(tmp_path / "stack.tif", tmp_path, cache_gb=cache_gb, **settings)
        np.testing.assert_array_equal(as_floats(found), expected)


def test_pages_have_the_class_of_their_stack_and_keep_their_palette(tmp_path):
    pages = [Image.fromarray(image).quantize(16) for image in random_images(5)]
    for name, some in (("a", pages[:3]), ("b", pages[3:])):
        (tmp_path / "data" / name).mkdir(parents=True)
        some[0].save(tmp_path / "data" / name / "s.tif", save_all=True, append_images=some[1:])
    pixels, labels = opened(tmp_path / "data", tmp_path).read(np.arange(5))
    assert labels.tolist() == [0, 0, 0, 1, 1]
    np.testing.assert_array_equal(pixels.transpose(0, 2, 3, 1), [p.convert("RGB") for p in pages])


def test_the_channels_of_a_hyperstack_stay_together(tmp_path):
    stack = UNIT[..., :2].astype(np.float32).transpose(0, 3, 1, 2)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    np.testing.assert_allclose(
        as_floats(opened(tmp_path / "a.tif", tmp_path)), stack * 2 - 1, atol=1e-6
    )
    assert len(opened(tmp_path / "a.tif", tmp_path, channels=1)) == 12


def test_the_files_of_one_ome_set_give_each_page_once(tmp_path):
    parts = "".join(
        f'<TiffData FirstT="{3 * n}" PlaneCount="3"><UUID FileName="{n}.tif">u{n}</UUID></TiffData>'
        for n in range(2)
    )
    sizes = 'SizeX="8" SizeY="8" SizeC="1" SizeZ="1" SizeT="6" DimensionOrder="XYCZT" Type="uint16"'
    for n, pages in enumerate(np.split(GRAY, 2)):
        ome = f'<OME UUID="u{n}"><Image><Pixels {sizes}>{parts}</Pixels></Image></OME>'
        options = {"description": ome, "metadata": None, "photometric": "minisblack"}
        tifffile.imwrite(tmp_path / f"{n}.tif", pages, **options)
    found = as_floats(opened(tmp_path, tmp_path, value_range=(0, 4095), channels=1))
    np.testing.assert_allclose(found[:, 0], GRAY / 4095 * 2 - 1, atol=1e-6)


def test_a_stack_that_is_cut_short_is_named(tmp_path, capsys):
    pages = [Image.fromarray(image) for image in random_images(6)]
    pages[0].save(path := tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert len(opened(path, tmp_path)) == 3
    assert "a.tif is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("dtype", "channels", "bounds"),
    [
        ("uint16", 1, (0, 4095)),
        ("uint16", 3, None),
        ("uint16", 5, (0, 4095)),
        ("int16", 1, (-1000, 2000)),
        ("float16", 1, None),
        ("float32", 3, (-3, 40)),
        ("float64", 1, (0, 1e-6)),
        ("uint8", 2, None),
    ],
)
def test_what_is_read_is_written_back_in_its_own_units(dtype, channels, bounds, tmp_path):
    black, white = bounds or (0, 1 if dtype[0] == "f" else np.iinfo(dtype).max)
    values = (UNIT[..., :channels] * (white - black) + black).astype(dtype)
    (data := tmp_path / "data").mkdir()
    suffix = sample_suffix(values)
    for number, image in enumerate(values):
        save_values(image, data / f"{number}{suffix}", suffix)
    read = tifffile.imread if suffix == ".tif" else Image.open
    assert sorted(np.ravel(read(data / f"0{suffix}"))) == sorted(values[0].ravel())
    for source in (data, values):
        images = opened(source, tmp_path, value_range=bounds)
        back = images.units.values(torch.from_numpy(as_floats(images)))
        assert back.dtype == dtype
        np.testing.assert_allclose(back, values, rtol=0, atol=(white - black) * 1e-6)
        assert images.units.is_picture == (dtype == "uint8" or (source is values and white == 1))


def test_a_shard_of_latents_is_used_as_it_is(tmp_path):
    latents = 3 * np.random.default_rng(0).standard_normal((3, 4, 8, 8), np.float32)
    shard = write_tar(tmp_path / "a.tar", {f"{n}.npy": latent for n, latent in enumerate(latents)})
    images = opened(shard, tmp_path, latents=True)
    np.testing.assert_allclose(images.pixels(range(3)), latents, atol=1e-6)
    assert images.unbounded
    with pytest.raises(ValueError, match="latents are never resized"):
        opened(shard, tmp_path, latents=True, size=4)


# Each pixel holds its own row and column.
PLACES = np.dstack([*np.mgrid[:12, :20], np.full((12, 20), 255)]).astype(np.uint8)


@pytest.mark.parametrize("form", ["cached", "uncached", "array", "dataset"])
def test_random_crops_are_patches_from_anywhere_at_the_images_own_scale(form, tmp_path):
    data = {"array": PLACES[None], "dataset": [Image.fromarray(PLACES)]}.get(form)
    data = write_files(tmp_path / "data", [PLACES]) / "0.png" if data is None else data
    images = opened(data, tmp_path, crop="random", cache_gb=(form == "cached" and 1) or 0)
    torch.manual_seed(0)
    crops = images.pixels(np.zeros(600, int)).transpose(0, 2, 3, 1)
    corners = crops[:, 0, 0, :2].tolist()
    assert set(map(tuple, corners)) == {(top, left) for top in range(5) for left in range(13)}
    np.testing.assert_array_equal(crops, [PLACES[t : t + 8, n : n + 8] for t, n in corners])


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_resize_scales_the_shorter_side_before_the_crop(suffix, tmp_path):
    data = write_files(tmp_path / "data", [PLACES.repeat(8, 0).repeat(8, 1) * 8], suffix)
    whole = Image.open(data / f"0{suffix}").resize((20, 12), Image.Resampling.BICUBIC)
    found = opened(data, tmp_path, resize=12).pixels([0])[0].transpose(1, 2, 0)
    np.testing.assert_allclose(
        found, np.asarray(whole, int)[2:10, 6:14], atol=3 * (suffix == ".jpg")
    )


def test_random_crops_of_any_sizes_resume_exactly(tmp_path):
    data = write_files(tmp_path / "data", [random_images(1, *s, 3)[0] for s in ((5, 9), (30, 11))])
    train_small(data, tmp_path / "whole", steps=4, crop="random", flip=True)
    train_small(data, tmp_path / "parts", steps=2, crop="random", flip=True, cache_gb=0)
    dvdp.train(data, tmp_path / "parts", steps=4, resume=True, workers=1)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
