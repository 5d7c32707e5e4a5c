"""Shards, tables and metadata files, against the same pictures in a clean folder."""

import csv
import json
import pickle
import shutil

import numpy as np
import pytest

import dvdp
from image_files import named, opened, png, write_files, write_tar
from small_runs import assert_same_state, random_images, train_small

datasets = pytest.importorskip("datasets")
webdataset = pytest.importorskip("webdataset")

COUNT = 12
IMAGES = random_images(COUNT, 10, 12, 3)
CLASSES = ("cat", "dog", "émeu")
LABELS = [number % 3 for number in range(COUNT)]
VECTORS = np.arange(COUNT * 3, dtype=np.float32).reshape(COUNT, 3) / 4
CAPTIONS = [f'picture {number}, "quoted"; é' for number in range(COUNT)]
SHUFFLED = np.random.default_rng(0).permutation(COUNT).tolist()


def clean(root):
    for number, image in enumerate(IMAGES):
        (folder := root / CLASSES[LABELS[number]]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(png(image))
    return root


def shards(root):
    root.mkdir(parents=True)
    with webdataset.ShardWriter(str(root / "part-%03d.tar"), maxcount=4, verbose=0) as writer:
        for n in SHUFFLED:
            files = {"png": png(IMAGES[n]), "txt": CAPTIONS[n], "clip.npy": VECTORS[n]}
            writer.write({"__key__": str(n), "json": {"label": CLASSES[LABELS[n]]}, **files})
    return root


def shard_pattern(root):
    return shards(root) / "part-{000..002}.tar"


def compressed_folder(root):
    for n in range(COUNT):
        folder = clean(root) / CLASSES[LABELS[n]]
        (folder / f"{n}.txt").write_text(CAPTIONS[n] + "\n", "utf-8")
        np.save(folder / f"{n}.clip.npy", VECTORS[n])
    return shutil.make_archive(root, "gztar", root)


def table(root=None, numbers=SHUFFLED):
    columns = {
        "image": [{"bytes": png(IMAGES[n]), "path": f"{n}.png"} for n in numbers],
        "label": [LABELS[n] for n in numbers],
        "text": [CAPTIONS[n] for n in numbers],
        "clip": [VECTORS[n].tolist() for n in numbers],
    }
    made = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    return made.cast_column("label", datasets.ClassLabel(names=list(CLASSES)))


def parquet(root):
    for number in range(2):
        part = table(numbers=SHUFFLED[6 * number :][:6])
        part.to_parquet(root / f"data/train-0000{number}-of-00002.parquet", batch_size=3)
    return root


def arrow(root):
    table().save_to_disk(root)
    return root


def rows(root):
    write_files(root / "images", IMAGES)
    return [
        {
            "file_name": f"images/{n}.png",
            "label": CLASSES[LABELS[n]],
            "text": CAPTIONS[n],
            "clip": VECTORS[n].tolist(),
        }
        for n in SHUFFLED
    ]


def jsonl(root):
    lines = [json.dumps(row) + "\n" for row in rows(root)]
    (root / "metadata.jsonl").write_text("".join(lines))
    return root


def spreadsheet(root, delimiter=",", encoding="utf-8", title=""):
    listed = rows(root)
    with (root / "metadata.csv").open("w", newline="", encoding=encoding) as file:
        file.write(title)
        writer = csv.DictWriter(file, listed[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(listed)
    return root


def european_spreadsheet(root):
    return spreadsheet(root, ";", "utf-8-sig", "Our pictures;;;\r\n\r\n")


def zipped_jsonl(root):
    return shutil.make_archive(root, "zip", jsonl(root).parent, root.name)


FORMS = (shards, shard_pattern, compressed_folder, table, parquet, arrow, jsonl, spreadsheet)
FORMS += (european_spreadsheet, zipped_jsonl)


@pytest.mark.parametrize("make", FORMS)
def test_each_form_reads_as_a_clean_folder_does(make, tmp_path, capsys):
    data, every = make(tmp_path / "data"), np.arange(COUNT)
    folder = opened(clean(tmp_path / "clean"), tmp_path, cache_gb=0)
    numbers = sorted(range(COUNT), key=lambda n: (LABELS[n], f"{n}.png"))
    for cache_gb in (1, 1, 0):
        images = opened(data, tmp_path, cache_gb=cache_gb, condition=["clip"], text_encoder="any")
        pixels, labels, conditioning = pickle.loads(pickle.dumps(images)).examples(every)
        assert images.classes == folder.classes == CLASSES
        np.testing.assert_array_equal(pixels, folder.pixels(every))
        np.testing.assert_array_equal(labels, folder.labels)
        np.testing.assert_array_equal(conditioning["clip"], VECTORS[numbers])
        assert conditioning["embedding"] == [CAPTIONS[n] for n in numbers]
    assert "skipping" not in capsys.readouterr().err
    plain = opened(data, tmp_path, conditional=False)
    np.testing.assert_array_equal(plain.pixels(every), pixels)
    assert "see --text-encoder, --condition" in capsys.readouterr().err


@pytest.mark.parametrize("make", [shards, table])
def test_a_resumed_run_is_that_of_the_clean_folder(make, tmp_path):
    train_small(clean(tmp_path / "clean"), tmp_path / "whole", steps=4, flip=True)
    train_small(data := make(tmp_path / "data"), tmp_path / "parts", steps=2, flip=True)
    dvdp.train(data, tmp_path / "parts", steps=4, resume=True, workers=1)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("damage", ["cut", "header", "junk", "gone"])
def test_a_damaged_shard_is_named_and_the_rest_is_used(damage, tmp_path, capsys):
    pattern, shard = shard_pattern(tmp_path / "data"), tmp_path / "data/part-001.tar"
    content = shard.read_bytes()
    third = content.index(f"{SHUFFLED[6]}.clip.npy".encode()) - 1024  # with its extended header
    spoilt = {"cut": content[:third], "header": content[:third] + b"?" + content[third + 1 :]}
    shard.unlink() if damage == "gone" else shard.write_bytes(spoilt.get(damage, b"junk"))
    assert len(opened(pattern, tmp_path)) == (10 if damage in spoilt else 8)
    assert "part-001.tar" in capsys.readouterr().err


def test_a_damaged_parquet_file_is_named_and_the_rest_is_used(tmp_path, capsys):
    first, second = sorted(parquet(tmp_path / "data").glob("data/*"))
    first.write_bytes(first.read_bytes()[:-20])
    second.write_bytes(b"PAR1" + bytes(40) + second.read_bytes()[44:])
    images = opened(tmp_path / "data", tmp_path, condition=["clip"])
    assert sorted(images.examples(np.arange(3))[2]["clip"][:, 0]) == sorted(
        VECTORS[SHUFFLED[9:], 0]
    )
    messages = capsys.readouterr().err
    assert (len(images), first.name in messages, second.name in messages) == (3, True, True)


def test_a_shard_that_is_lost_in_training_stops_nothing(tmp_path, capsys):
    images = opened(
        shards(tmp_path / "data"), tmp_path, cache_gb=0, condition=["clip"], size=(10, 12)
    )
    (tmp_path / "data/part-000.tar").unlink()
    pixels, labels, conditioning = images.examples(np.arange(COUNT))
    numbers = (conditioning["clip"][:, 0] / 0.75).astype(int)
    np.testing.assert_array_equal(pixels.transpose(0, 2, 3, 1), IMAGES[numbers])
    np.testing.assert_array_equal(labels, numbers % 3)
    assert "part-000.tar" in capsys.readouterr().err


def test_bad_rows_are_named_and_left_out(tmp_path, capsys):
    listed = rows(tmp_path / "data")
    listed[0]["file_name"] = "images/gone.png"
    listed[1]["clip"], listed[2]["clip"], listed[3]["clip"] = [1, 2, 3], [1], None
    listed[4]["label"], listed[5]["clip"] = None, [1, 2, float("nan")]
    lines = [*map(json.dumps, listed), "", '{"file_name": "cut']
    (tmp_path / "data/metadata.jsonl").write_text("\n".join(lines))
    assert len(opened(tmp_path / "data", tmp_path, condition=["clip"])) == COUNT - 5
    messages = capsys.readouterr().err
    for expected in (
        "metadata.jsonl: images/gone.png is missing",
        f"{SHUFFLED[0]}.png: not in the metadata",
        f"{SHUFFLED[2]}.png: its clip has the shape (1,), not (3,)",
        f"{SHUFFLED[3]}.png: it has no clip",
        f"{SHUFFLED[4]}.png, with no label",
        f"{SHUFFLED[5]}.png: its clip has NaN",
        "line 14 of",
    ):
        assert expected in messages


def test_a_row_of_a_dataset_that_names_a_missing_file_is_left_out(tmp_path, capsys):
    paths = [str(path) for path in sorted(write_files(tmp_path / "a", IMAGES[:3]).iterdir())]
    data = datasets.Dataset.from_dict({"image": ["gone.png", *paths]})
    assert train_small(data.cast_column("image", datasets.Image()), tmp_path / "run", steps=1)
    assert (
        "row 0 of the dataset: [Errno 2] No such file or directory: 'gone.png'"
        in capsys.readouterr().err
    )


def test_other_labels_in_the_metadata_are_other_data(tmp_path):
    data = spreadsheet(tmp_path / "data")
    before = opened(data, tmp_path).fingerprint
    text = (data / "metadata.csv").read_text("utf-8")
    (data / "metadata.csv").write_text(text.replace("cat", "dog", 1), "utf-8")
    assert opened(data, tmp_path).fingerprint != before


@pytest.mark.parametrize(
    ("text", "settings", "labels"),
    [
        ("File Name, Label\n0.png, 1.0\n.\\1.png, 0\n", {}, ["0", "1"]),
        ("id\tdx\n0\tb\n1\ta\n", {"image_column": "id", "label_column": "dx"}, ["a", "b"]),
        ("file_name,label\nC:\\lab\\0.jpg,b\nC:\\lab\\1.jpg,a\n", {}, ["a", "b"]),
    ],
)
def test_metadata_as_people_write_it(text, settings, labels, tmp_path):
    (write_files(tmp_path / "data", IMAGES[:2]) / "metadata.csv").write_text(text)
    images = opened(tmp_path / "data", tmp_path, size=(10, 12), **settings)
    assert named(images) == labels
    np.testing.assert_array_equal(images.pixels([1, 0]).transpose(0, 2, 3, 1), IMAGES[:2])


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("file_name,text\n0.png,é".encode("utf-16"), {}, "must be saved as UTF-8"),
        (b"file_name,text\n0.png,a cat, asleep", {}, "line 2: it has 3 cells"),
        (b"file_name,label\n7.png,a", {}, "no file_name in .* is that of an image"),
        (
            b"file_name,label\n0.png,a\n1.png,b\n2.png,\n3.png,",
            {},
            "no label for .*2.png and 1 more",
        ),
        (b"file_name,text\n0.png,a", {"condition": ["clip"]}, "no column 'clip'; it has text"),
        (b"file_name,text\n0.png,a", {"condition": ["text"]}, "captions need --text-encoder"),
        (b"file_name,text\n0.png,a", {"image_column": "photo"}, "no column 'photo'"),
        (b"file_name,text\n0.png,a", {"split": "train"}, "has no split 'train'"),
    ],
)
def test_metadata_in_doubt_is_refused(content, settings, message, tmp_path):
    (write_files(tmp_path / "data", IMAGES[:4]) / "metadata.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        opened(tmp_path / "data", tmp_path, **settings)


def split_folders(root):
    for name, part in (("train", IMAGES[:8]), ("validation", IMAGES[8:])):
        write_files(root / name, part)
        lines = [f"{n}.png,{n // 4}\n" for n in range(len(part))]
        (root / name / "metadata.csv").write_text("".join(["file_name,label\n", *lines]))
    return root


def split_shards(root):
    for name, part in (("train", IMAGES[:8]), ("val", IMAGES[8:])):
        write_tar(root / f"pets-{name}-000.tar", {f"{n}.png": png(i) for n, i in enumerate(part)})
    return root


def split_column(root):
    lines = [f"{n}.png,{'train' if n < 8 else 'valid'}\n" for n in range(COUNT)]
    (write_files(root, IMAGES) / "metadata.csv").write_text("".join(["file_name,split\n", *lines]))
    return root


def split_arrays(root):
    np.savez(root.with_suffix(".npz"), x_train=IMAGES[:8], x_val=IMAGES[8:])
    return root.with_suffix(".npz")


def split_datasets(root):
    parts = {"train": table(numbers=range(8)), "validation": table(numbers=range(8, COUNT))}
    return datasets.DatasetDict(parts)


@pytest.mark.parametrize(
    "make", [split_folders, split_shards, split_column, split_arrays, split_datasets]
)
def test_a_split_is_chosen_by_name(make, tmp_path):
    data = make(tmp_path / "data")
    for split, expected in (("train", IMAGES[:8]), ("val", IMAGES[8:])):
        images = opened(data, tmp_path, split=split, size=(10, 12))
        found = images.pixels(range(len(images))).transpose(0, 2, 3, 1)
        assert sorted(map(png, found)) == sorted(map(png, expected))
    with pytest.raises(ValueError, match="no split 'test'"):
        opened(data, tmp_path, split="test")
    if make is not split_arrays:
        with pytest.raises(ValueError, match="splits"):
            opened(data, tmp_path)


@pytest.mark.parametrize("make", [split_folders, split_shards, split_column])
def test_all_splits_may_be_asked_for(make, tmp_path):
    assert len(opened(make(tmp_path / "data"), tmp_path, split="all")) == COUNT


def test_a_class_in_two_spellings_is_reported(tmp_path, capsys):
    data = write_files(tmp_path / "data", IMAGES[:2])
    (data / "metadata.csv").write_text("file_name,label\n0.png,Cat\n1.png,cat.")
    assert opened(data, tmp_path).classes == ("Cat", "cat.")
    assert "both 'Cat' and 'cat.'" in capsys.readouterr().err


def test_a_class_may_be_named_like_a_split(tmp_path):
    for name in ("train/bus", "train/train", "val/bus", "val/train"):
        write_files(tmp_path / "data" / name, IMAGES[:1])
    assert named(opened(tmp_path / "data", tmp_path, split="train")) == ["bus", "train"]


def test_the_images_of_one_sample_are_told_from_dotted_names(tmp_path):
    a, b = png(IMAGES[0]), png(IMAGES[1])
    assert (
        len(opened(write_tar(tmp_path / "a.tar", {"cat.1.png": a, "cat.2.png": b}), tmp_path)) == 2
    )
    assert len(opened(write_tar(tmp_path / "b.tar", {"1.png": a, "1.seg.png": b}), tmp_path)) == 1
    pairs = write_tar(tmp_path / "c.tar", {"1.day.png": a, "1.night.png": b})
    with pytest.raises(ValueError, match="choose one with --image-column"):
        opened(pairs, tmp_path)
    images = opened(pairs, tmp_path, image_column="night", condition=["day"], size=(10, 12))
    pixels, _, conditioning = images.examples(np.arange(1))
    np.testing.assert_array_equal(pixels[0].transpose(1, 2, 0), IMAGES[1])
    np.testing.assert_allclose(conditioning["day"][0].transpose(1, 2, 0), IMAGES[0] / 255, 1e-6)


def test_keys_may_begin_again_in_every_shard(tmp_path):
    for shard in range(2):
        members = {"0.png": png(IMAGES[shard]), "0.cls": str(shard)}
        write_tar(tmp_path / f"data/{shard}.tar", members)
    assert named(opened(tmp_path / "data", tmp_path)) == ["0", "1"]


@pytest.mark.parametrize("spelling", ["{}", "n{:03d}"])
def test_numbered_classes_come_in_the_order_of_their_folders(spelling, tmp_path):
    members = {}
    for n in SHUFFLED:
        write_files(tmp_path / "clean" / spelling.format(n), [IMAGES[n]])
        members |= {f"{n}.png": png(IMAGES[n]), f"{n}.cls": str(n)}
    shard = opened(write_tar(tmp_path / "a.tar", members), tmp_path, cache_gb=0)
    every = np.arange(COUNT)
    np.testing.assert_equal(shard.read(every), opened(tmp_path / "clean", tmp_path).read(every))


def test_a_backup_among_images_is_not_a_shard(tmp_path):
    data = clean(tmp_path / "data")
    write_tar(data / "backup.tar", {"0.png": png(IMAGES[0])})
    assert len(opened(data, tmp_path)) == COUNT
