import numpy as np
import pytest
from PIL import Image, ImageOps

from dvdp.data.sources import open_images
from image_files import as_floats
from small_runs import random_images, small_config

BYTES = random_images(5, 8, 12, 3)
EXPECTED = BYTES.transpose(0, 3, 1, 2) / 127.5 - 1


def opened(data, tmp_path, **settings):
    return open_images(data, small_config(**{"size": (8, 12)} | settings), tmp_path / "cache")


@pytest.mark.parametrize(
    "array",
    [
        BYTES,
        BYTES.transpose(0, 3, 1, 2),
        np.asfortranarray(BYTES),
        BYTES.astype(np.int64),
        BYTES.astype(">f4"),
        BYTES / 255,
        BYTES / 127.5 - 1,
        BYTES.astype(np.uint16) * 257,
    ],
    ids=["nhwc", "nchw", "fortran", "int64", "big-endian", "0 to 1", "-1 to 1", "16-bit"],
)
@pytest.mark.parametrize(
    ("name", "save"), [("a.npy", np.save), ("a.npz", np.savez), ("a.npz", np.savez_compressed)]
)
def test_every_way_to_save_gives_the_same_images(tmp_path, array, name, save):
    save(tmp_path / name, array)
    np.testing.assert_allclose(as_floats(opened(tmp_path / name, tmp_path)), EXPECTED, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "channels"), [((8, 12), 1), ((8, 12, 2), 2), ((7, 8, 12), 7), ((1, 8, 12), 1)]
)
def test_any_channel_count(tmp_path, shape, channels):
    assert as_floats(opened(random_images(2, *shape), tmp_path)).shape == (2, channels, 8, 12)


def test_an_ambiguous_layout_is_asked_for(tmp_path):
    array = random_images(2, 16, 8, 12)
    with pytest.raises(ValueError, match="Set layout"):
        opened(array, tmp_path)
    np.testing.assert_array_equal(opened(array, tmp_path, layout="nchw").pixels([0, 1]), array)


def test_an_unusual_range_is_asked_for(tmp_path):
    with pytest.raises(ValueError, match="set value_range"):
        opened(BYTES / 100, tmp_path)
    images = opened(BYTES / 100, tmp_path, value_range=(0, 2.55))
    np.testing.assert_allclose(as_floats(images), EXPECTED, atol=1e-6)


def test_resizing_agrees_with_pillow(tmp_path):
    array = random_images(1, 32, 64, 3)
    expected = Image.fromarray(array[0, :, 8:56])
    expected = np.asarray(ImageOps.fit(expected, (12, 8), Image.Resampling.BILINEAR))
    got = as_floats(opened(array, tmp_path))[0].transpose(1, 2, 0)
    np.testing.assert_allclose(got, expected / 127.5 - 1, atol=1 / 127.5)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.array([10, 2, 2, 10, 7]), ("2", "7", "10")),
        (np.array([[3.0], [1], [1], [3], [2]]), ("1", "2", "3")),
        (np.array(list("caacb")), ("a", "b", "c")),
    ],
)
def test_labels_become_classes(tmp_path, labels, classes):
    np.savez(tmp_path / "a.npz", x_test=BYTES[:2], y_test=[0, 1], x_train=BYTES, y_train=labels)
    images = opened(tmp_path / "a.npz", tmp_path)
    assert (images.classes, images.labels.tolist()) == (classes, [2, 0, 0, 2, 1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": BYTES, "b": BYTES}, "several arrays"),
        ({"a": np.zeros((5, 64))}, "no array of images"),
        ({"a": BYTES[:0]}, "expected images"),
        ({"a": BYTES[0]}, "looks like one image"),
        ({"a": BYTES * np.nan}, "NaN"),
        ({"a": BYTES.astype(object)}, "pickled"),
        ({"images": BYTES, "labels": [1, 2]}, r"labels must have shape \(5,\)"),
        ({"images": BYTES, "labels": np.arange(5) / 2}, "whole numbers"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        opened(tmp_path / "a.npz", tmp_path)


def test_half_a_file_is_refused(tmp_path):
    np.save(path := tmp_path / "a.npy", BYTES)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        opened(path, tmp_path)
