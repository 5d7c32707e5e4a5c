import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from torch.utils.data import Subset

from image_files import named, opened, write_files
from small_runs import random_images, write_classes

IMAGES = random_images(6)
LABELS = np.array([2, 0, 1, 1, 0, 2])


def folders(root, *names):
    for name in names:
        write_files(root / name, IMAGES[:2])
    return root


def zipped(folder):
    return shutil.make_archive(folder, "zip", folder.parent, folder.name)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("train/cat", "train/dog", "val/cat", "val/dog"), "splits, not classes: .*data/train;"),
        (("Testing", "Training", "extra"), "splits, not classes: .*data/Training;"),
        (("seg_test", "seg_train"), "data/seg_train;"),
        (("train2017", "val2017"), "data/train2017;"),
        (("00000", "01000", "02000"), "shards, not classes"),
    ],
)
@pytest.mark.parametrize("pack", [str, zipped])
def test_splits_and_shards_are_not_taken_for_classes(tmp_path, names, message, pack):
    data = pack(folders(tmp_path / "data", *names))
    with pytest.raises(ValueError, match=message):
        opened(data, tmp_path)
    assert len(opened(data, tmp_path, conditional=False)) == 2 * len(names)


@pytest.mark.parametrize(
    "names",
    [
        ("bus", "train"),
        ("bullet_train", "freight_train"),
        ("ant", "bee", "bullet train", "cat", "test tube"),
        ("00000", "00001", "00002"),
        ("contest", "oval", "valley"),
    ],
)
def test_classes_that_resemble_them_are_classes(tmp_path, names):
    assert opened(folders(tmp_path / "data", *names), tmp_path).classes == names


@pytest.mark.parametrize("pack", [str, zipped])
def test_a_dataset_json_gives_the_classes_of_shards(tmp_path, pack):
    data = folders(tmp_path / "data", "00000", "00001")
    rows = [["00001/1.png", 7], ["00000/0.png", 10], ["00000/1.png", 7], ["00001/0.png", 2]]
    (data / "dataset.json").write_text(json.dumps({"labels": rows}))
    images = opened(pack(data), tmp_path)
    assert named(images) == ["2", "7", "7", "10"]
    assert (images.pixels(range(4)).transpose(0, 2, 3, 1) == IMAGES[[0, 1, 1, 0]]).all()
    (data / "dataset.json").write_text(json.dumps({"labels": rows[1:]}))
    with pytest.raises(ValueError, match=r"no label for .*00001/1\.png"):
        opened(pack(data), tmp_path)
    (data / "dataset.json").write_text('{"labels": null}')
    assert opened(pack(data), tmp_path).classes == ()
    (data / "dataset.json").write_text('{"title": "of another kind"}')
    assert opened(pack(data), tmp_path).classes == ("00000", "00001")


@pytest.mark.parametrize("inside", ["", "photos"])
def test_a_cover_does_not_cost_the_classes(tmp_path, capsys, inside):
    write_classes(tmp_path / "data" / inside)
    data = write_files(tmp_path / "data", IMAGES[:1], "cover.png")
    images = opened(data, tmp_path)
    assert named(images) == ["cat"] * 3 + ["dog"] * 3
    assert (images.pixels(np.arange(6)).transpose(0, 2, 3, 1) == IMAGES[[0, 2, 4, 1, 3, 5]]).all()
    assert "0cover.png" in capsys.readouterr().err
    assert len(opened(data, tmp_path, conditional=False)) == 7


def test_many_loose_images_are_kept_and_the_loss_of_classes_is_told(tmp_path, capsys):
    images = opened(write_files(write_classes(tmp_path / "data"), IMAGES), tmp_path)
    assert (len(images), images.classes) == (12, ())
    assert "0.png and 5 more" in capsys.readouterr().err


def test_numerals_are_numbered_by_value_everywhere(tmp_path):
    names = tuple(map(str, range(12)))
    np.savez(tmp_path / "a.npz", images=random_images(12), labels=names)
    pairs = list(zip(random_images(12), names, strict=True))
    for data in (folders(tmp_path / "data", *names), tmp_path / "a.npz", pairs):
        images = opened(data, tmp_path, conditional=True)
        assert images.classes == names
        assert sorted(named(images)) == sorted(names * (len(images) // 12))


@pytest.mark.parametrize("key", ["labels", "arr_1", "species"])
@pytest.mark.parametrize("labels", [LABELS, np.eye(3)[LABELS], np.eye(3, dtype=bool)[LABELS]])
@pytest.mark.parametrize("kind", [str, object])
def test_the_labels_of_an_npz_are_found_among_other_arrays(tmp_path, key, labels, kind):
    others = {"filenames": np.array(list("abcdef"), kind), "ids": np.arange(6), "age": LABELS / 7}
    np.savez(tmp_path / "a.npz", images=IMAGES, **{key: labels}, **others)
    assert named(opened(tmp_path / "a.npz", tmp_path)) == list(map(str, LABELS))


def test_file_names_are_not_classes(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", images=IMAGES, filenames=list("abcdef"))
    assert opened(tmp_path / "a.npz", tmp_path).classes == ()
    assert "filenames" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arrays",
    [
        {"labels": np.ones((6, 3))},
        {"labels": LABELS[:4]},
        {"labels": LABELS.astype(object)},
        {"labels": LABELS * np.nan},
        {"colour": LABELS, "shape": LABELS},
    ],
    ids=["several each", "too few", "pickled", "NaN", "two candidates"],
)
def test_labels_in_doubt_are_refused_unless_they_are_not_wanted(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", images=IMAGES, **arrays)
    with pytest.raises(ValueError, match="labels"):
        opened(tmp_path / "a.npz", tmp_path)
    assert len(opened(tmp_path / "a.npz", tmp_path, conditional=False)) == 6


class Table(list):
    """As a Hugging Face dataset with a ClassLabel column."""

    def __init__(self, key, labels):
        super().__init__({"image": i, key: int(n)} for i, n in zip(IMAGES, labels, strict=True))
        self.features = {"image": object(), key: SimpleNamespace(names=["ant", "bee", "cat"])}


@pytest.mark.parametrize("key", ["label", "labels", "fine_label"])
def test_a_class_label_column_names_the_classes(tmp_path, key):
    table = Table(key, LABELS)
    assert named(opened(table, tmp_path)) == ["cat", "ant", "bee", "bee", "ant", "cat"]
    assert named(opened(Subset(table, [1, 2]), tmp_path)) == ["ant", "bee"]
    unlabelled = Table(key, [-1] * 6)
    with pytest.raises(ValueError, match="label -1 is none of the 3 classes"):
        opened(unlabelled, tmp_path)
    assert opened(unlabelled, tmp_path, conditional=False).classes == ()


@pytest.mark.parametrize(
    ("labels", "names"),
    [(LABELS + 1, "312213"), (np.eye(3)[LABELS], "201102"), (list("cabbac"), "cabbac")],
)
def test_a_datasets_labels_follow_the_rule_of_arrays(tmp_path, capsys, labels, names):
    pairs = list(zip(IMAGES, labels, strict=True))
    images = opened(pairs, tmp_path, conditional=True)
    assert (named(images), len(images.classes)) == (list(names), 3)
    assert opened(pairs, tmp_path).classes == ()
    assert "conditional=True" in capsys.readouterr().err
