import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

import dvdp
from dvdp.common.ranks import Ranks
from dvdp.runs.checkpoints import Description
from dvdp.runs.folder import RunFolder
from dvdp.training.data import data_facts, prepare_data
from image_files import as_floats, write_files
from small_runs import SMALL, random_images, small_config, train_small, write_classes

GREY = (np.arange(4 * 64).reshape(4, 8, 8) * 7 % 256).astype(np.uint8)


def started(data, tmp_path, stored=None, new_data=False, **settings):
    """The images of a run that starts or resumes, and the description that it then stores."""
    config = stored.config if stored else small_config(**settings)
    place = RunFolder(tmp_path), Ranks(torch.device("cpu"))
    images = prepare_data(data, config, *place, stored, new_data)[0]
    description = Description(config, {}, images.shape, images.classes, data_facts(data, images))
    return images, Description.from_json(description.to_json(), tmp_path)


def test_a_tensor_of_latents_keeps_its_size(tmp_path):
    settings = {name: value for name, value in SMALL.items() if name != "size"}
    latents = torch.randn(3, 4, 16, 24, requires_grad=True).bfloat16()
    run = dvdp.train(latents, tmp_path, steps=1, value_range=(-1, 1), **settings)
    assert run.shape == (4, 16, 24)
    assert json.loads((tmp_path / "run.json").read_text())["data"]["unbounded"]


@pytest.mark.parametrize("conditional", [None, False])
def test_parts_of_an_item_that_have_no_name_are_refused(tmp_path, conditional):
    with pytest.raises(ValueError, match="items have element 2, which would not be used"):
        train_small([(GREY[0], 0, "a")], tmp_path, conditional=conditional)


def test_another_dataset_of_the_same_length_is_noticed(tmp_path):
    pairs = list(zip(random_images(4), [0, 1, 0, 1], strict=True))
    _, stored = started(pairs, tmp_path, conditional=True)
    started([(image / 255 + 1e-4, label) for image, label in pairs], tmp_path, stored)
    for other in (
        [(random_images(1, seed=1)[0], 0), *pairs[1:]],
        [(image, 1 - label) for image, label in pairs],
    ):
        with pytest.raises(ValueError, match="--new-data"):
            started(other, tmp_path, stored)
        started(other, tmp_path, started(other, tmp_path, stored, new_data=True)[1])


def test_a_dataset_of_one_class_resumes_without_classes(tmp_path):
    dataset = type("OneClass", (list,), {"classes": ["cat"]})((image, 0) for image in GREY)
    assert started(dataset, tmp_path, started(dataset, tmp_path)[1])[0].classes == ()


class Flipped:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return GREY[0] if self.draw() < 0.5 else 255 - GREY[0]


@pytest.mark.parametrize("draw", [random.random, np.random.rand, np.random.default_rng(0).random])
def test_random_transforms_are_not_taken_for_other_data(tmp_path, draw):
    stored = None
    for _ in range(8):
        draw()
        images, stored = started(Flipped(draw), tmp_path, stored)
    assert (images.facts["probes"] is None) == (draw not in (random.random, np.random.rand))


def splits(folder):
    write_files(folder / "train", GREY[:2], ".pgm")
    write_files(folder / "val", GREY[2:], ".pgm")
    write_files(folder / "val", GREY, ".pnm")
    return folder


def cover(folder):
    for name, image in zip(("", "a", "b", "c"), GREY, strict=True):
        write_files(folder / name, [image], ".pgm")
    return folder


def numerals(folder):
    for name, image in zip(("0", "1", "10", "2"), GREY, strict=True):
        write_files(folder / name, [image], ".pgm")
    return folder


def deep(folder):
    write_files(folder, GREY.astype(np.uint16), ".pgm")
    write_files(folder, GREY.astype(np.float32), ".tif")
    return folder


def file_names(folder):
    np.savez(folder.with_suffix(".npz"), images=GREY, filenames=list("abcd"))
    return folder.with_suffix(".npz")


def extra_keys(folder):
    return [{"image": Image.fromarray(g), "label": n + 1, "id": 0} for n, g in enumerate(GREY)]


# What release 0.3.0 stored for each, and the black and white that it trained with.
@pytest.mark.parametrize(
    ("make", "settings", "fingerprint", "classes", "labels", "bounds"),
    [
        (splits, {}, "f11cbb6baf80e135", ("train", "val"), [0, 0, 1, 1], (0, 255)),
        (cover, {}, "3edfa04dbb9acdd6", (), None, (0, 255)),
        (numerals, {}, "12f35b7c7c923f42", ("0", "1", "10", "2"), [0, 1, 2, 3], (0, 255)),
        (deep, {"value_range": (0, 255)}, "058dba60138efd91", (), None, (0, 65535)),
        (file_names, {}, "7b1b2a4f3ee291a4", tuple("abcd"), [0, 1, 2, 3], (0, 255)),
        (extra_keys, {"conditional": True}, "4 items", tuple("01234"), [1, 2, 3, 4], (0, 255)),
        (lambda _: GREY / 255 - 0.01, {}, "77c52705b543ae0f", (), None, (-255 + 2.55, 255 + 2.55)),
    ],
)
def test_a_run_of_the_first_releases_goes_on_reading_as_it_did(
    tmp_path, make, settings, fingerprint, classes, labels, bounds
):
    data, facts = make(tmp_path / "data"), {"source": "", "count": 4, "fingerprint": fingerprint}
    stored = Description(small_config(channels=1, **settings), {}, (1, 8, 8), classes, facts)
    expected = (GREY - float(bounds[0])) / (bounds[1] - bounds[0]) * 2 - 1
    for _ in range(2):
        images, stored = started(data, tmp_path, stored)
        np.testing.assert_allclose(as_floats(images)[:, 0], expected, atol=1 / 255)
        np.testing.assert_array_equal(images.read(np.arange(4))[1], labels)


def test_a_run_of_release_0_4_goes_on_without_its_folders_metadata(tmp_path):
    data = numerals(tmp_path / "data")
    (data / "metadata.csv").write_text("file_name,label\n0/0.pgm,a\n1/0.pgm,b\n")
    facts = {
        "source": "",
        "count": 4,
        "fingerprint": "12f35b7c7c923f42",
        "ranges": {"uint8": [0, 255]},
    }
    stored = Description(small_config(channels=1), {}, (1, 8, 8), ("0", "1", "2", "10"), facts)
    for _ in range(2):
        images, stored = started(data, tmp_path, stored)
        assert images.labels.tolist() == [0, 1, 3, 2]
        np.testing.assert_array_equal(images.pixels(range(4))[:, 0], GREY)


def test_new_data_keeps_the_numbers_of_an_earlier_runs_classes(tmp_path):
    facts = {"source": "", "count": 9, "fingerprint": ""}
    stored = Description(small_config(), {}, (3, 8, 8), ("0", "1", "10", "2"), facts)
    images, _ = started(numerals(tmp_path / "data"), tmp_path, stored, new_data=True)
    assert (images.classes, images.labels.tolist()) == (stored.classes, [0, 1, 3, 2])


def test_a_stray_lock_hides_no_class_and_previews_are_no_class(tmp_path):
    data = write_classes(tmp_path / "data")
    train_small(data, data / "run", steps=1, preview_every=1)
    (data / "cat" / ".dvdp-run").touch()
    assert started(data, tmp_path)[0].classes == ("cat", "dog")
    for path in (data / "run").iterdir():  # as 0.3.0 left a run that was started in its data
        path.rename(data / path.name)
    assert started(data, tmp_path)[0].classes == ("cat", "dog")


def test_a_run_trains_on_whatever_its_range_gives(tmp_path):
    images = np.random.default_rng(0).uniform(1, 9, (4, 8, 8)).astype(np.float32)
    assert train_small(images, tmp_path, steps=1, value_range=(0, 1)).step == 1
