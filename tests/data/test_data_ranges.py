import numpy as np
import pytest
import torch
from PIL import Image

from dvdp.planning.advice import plan
from image_files import as_floats, deep_colour_png, opened, write_files
from small_runs import random_images, train_small

UNIT = np.random.default_rng(0).random((6, 8, 8))
TWELVE_BITS = np.rint(UNIT * 4095).astype(np.uint16)
MASKS = (UNIT > 0.5).astype(np.uint8)
FORMS = ("array", "dataset", "PIL", "files")


def in_form(form, values, tmp_path):
    if form == "files":
        return write_files(
            tmp_path / "data", values, ".png" if values.dtype.kind == "u" else ".tif"
        )
    if form == "PIL":
        return [Image.fromarray(image) for image in values]
    return values if form == "array" else list(values)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("values", "given", "black", "white"),
    [
        (TWELVE_BITS, (0, 4095), 0, 4095),
        ((UNIT * 65535).astype(np.uint16), None, 0, 65535),
        ((UNIT * 3000 - 1000).astype(np.float32), (-1000, 2000), -1000, 2000),
        ((UNIT * 3000 - 1000).astype(np.int32), (-1000, 2000), -1000, 2000),
        ((UNIT * 255).astype(np.float32), None, 0, 255),
        ((UNIT * 2 - 1).astype(np.float32), None, -1, 1),
        (MASKS, None, 0, 1),
        (MASKS, (0, 1), 0, 1),
        (MASKS.astype(np.uint16), None, 0, 1),
        ((UNIT * 8).astype(np.uint8), (0, 7), 0, 7),
        ((UNIT * 256).astype(np.uint8), (16, 235), 16, 235),
    ],
)
def test_every_form_keeps_the_range_and_the_depth(tmp_path, form, values, given, black, white):
    images = opened(in_form(form, values, tmp_path), tmp_path, value_range=given, channels=1)
    expected = (values.astype(float) - black) / (white - black) * 2 - 1
    np.testing.assert_allclose(as_floats(images)[:, 0], expected, atol=1e-6)


def with_one(value):
    values = UNIT.astype(np.float32)
    values[2, 3, 4] = value
    return values


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "values",
    [
        TWELVE_BITS,
        TWELVE_BITS * 4,
        np.where(UNIT.max() == UNIT, 65535, TWELVE_BITS).astype(np.uint16),
        (UNIT * 4).astype(np.uint8),
        with_one(40),
        with_one(-0.9),
        (UNIT / 255).astype(np.float32),
    ],
    ids=["12 bits", "14 bits", "a hot pixel", "label maps", "one 40", "one -0.9", "divided twice"],
)
def test_a_range_in_doubt_is_asked_for(tmp_path, form, values):
    with pytest.raises(ValueError, match="set value_range"):
        opened(in_form(form, values, tmp_path), tmp_path)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("stray", "given"), [(-0.01, None), (1.02, None), (40, (0, 1))])
def test_one_stray_value_leaves_the_rest_alone(tmp_path, form, stray, given):
    data = in_form(form, with_one(stray), tmp_path)
    images = opened(data, tmp_path, channels=1, value_range=given)
    np.testing.assert_allclose(as_floats(images)[:, 0], with_one(stray) * 2 - 1, atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("given", [(0, 1), (-3, 3), (0, 4095)])
def test_a_range_that_cannot_be_of_these_bytes_is_refused(tmp_path, form, given):
    with pytest.raises(ValueError, match="does not suit 8-bit images"):
        opened(in_form(form, random_images(3), tmp_path), tmp_path, value_range=given)


@pytest.mark.parametrize("channels", [3, 4])
def test_16_bit_colour_keeps_its_low_bytes(tmp_path, channels):
    values = np.random.default_rng(0).integers(0, 4096, (8, 8, 3))
    stored = np.dstack([values, np.full((8, 8), 65535)])[..., :channels]
    (tmp_path / "a.png").write_bytes(deep_colour_png(stored))
    got = as_floats(opened(tmp_path, tmp_path, value_range=(0, 4095), cache_gb=0))[0]
    np.testing.assert_allclose(got.transpose(1, 2, 0), values / 4095 * 2 - 1, atol=1e-6)


def test_deep_files_and_masks_are_resized_as_their_bytes_are(tmp_path):
    grey = random_images(3, 32, 48) // 2 + 64
    for name, odd, clean, given in (
        ("deep", grey.astype(np.uint16) * 16, grey, (0, 255 * 16)),
        ("masks", grey % 2, grey % 2 * 255, None),
    ):
        expected = as_floats(opened(write_files(tmp_path / "clean", clean), tmp_path))
        for cache_gb in (0, 1, 1):
            data = write_files(tmp_path / name, odd)
            images = opened(data, tmp_path, value_range=given, cache_gb=cache_gb)
            np.testing.assert_allclose(as_floats(images), expected, atol=1 / 127.5)


def test_each_depth_in_a_folder_has_its_own_range(tmp_path):
    write_files(tmp_path / "data", TWELVE_BITS[:2])
    write_files(tmp_path / "data", [np.rint(UNIT[0] * 255).astype(np.uint8)], "0.png")
    images = opened(tmp_path / "data", tmp_path, value_range=(0, 4095), channels=1)
    np.testing.assert_allclose(as_floats(images)[:, 0], UNIT[[0, 0, 1]] * 2 - 1, atol=1 / 255)


def test_the_cache_follows_the_range(tmp_path):
    data = write_files(tmp_path / "data", TWELVE_BITS)
    for white in (4095, 8190, 4095):
        got = as_floats(opened(data, tmp_path, value_range=(0, white), channels=1))[:, 0]
        np.testing.assert_allclose(got, TWELVE_BITS / white * 2 - 1, atol=1e-6)


@pytest.mark.parametrize("odd", [UNIT[0] * 255, UNIT[0] * 2 - 1, UNIT[0] * np.nan])
def test_an_item_that_was_not_probed_is_still_checked(tmp_path, odd):
    dataset = [UNIT[index % 6] for index in range(200)]
    dataset[1] = odd
    with pytest.raises(ValueError, match="item 1 of the dataset"):
        as_floats(opened(dataset, tmp_path))


def test_a_rare_mask_among_blank_items_is_found(tmp_path):
    dataset = [0 * MASKS[0]] * 200
    dataset[1] = MASKS[0]
    assert as_floats(opened(dataset, tmp_path)).max() == 1


def test_training_and_planning_see_deep_files_as_they_see_floats(tmp_path):
    files = write_files(tmp_path / "data", TWELVE_BITS)
    sources = (files, {"value_range": (0, 4095), "channels": 1}), (TWELVE_BITS / 4095, {})
    runs = [train_small(d, tmp_path / str(len(s)), steps=2, **s) for d, s in sources]
    torch.testing.assert_close(runs[0].sample(2), runs[1].sample(2), atol=1e-3, rtol=0)
    network = {"size": 8, "width": 8, "multipliers": [1], "measure": False}
    bands = plan(files, **network, **sources[0][1])["bands"]
    energy = sum(band["power"] * band["values"] for band in bands)
    assert energy / 64 == pytest.approx(np.mean((UNIT * 2 - 1) ** 2), rel=1e-3)


@pytest.mark.parametrize("given", [None, (0, 4095)])
def test_a_pgm_that_states_its_white_needs_no_range_and_takes_it(tmp_path, given):
    (tmp_path / "a.pgm").write_bytes(b"P5 8 8 4095\n" + TWELVE_BITS[0].astype(">u2").tobytes())
    got = as_floats(opened(tmp_path, tmp_path, value_range=given, channels=1))
    np.testing.assert_allclose(got[0, 0], TWELVE_BITS[0] / 4095 * 2 - 1, atol=1 / 65535)
