import pickle
import shutil
import unicodedata
import zipfile

import numpy as np
import pytest
from PIL import Image

from image_files import opened
from small_runs import random_images, write_classes


def put(path, grey, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8), (grey,) * 3).save(path, **options)


def everything(images):
    return images.pixels(np.arange(len(images)))


@pytest.fixture
def messy(tmp_path):
    folder = tmp_path / "messy"
    put(folder / "a.JPG", 10)
    put(folder / "sub/b.webp", 20, lossless=True)
    put(folder / unicodedata.normalize("NFD", "été.png"), 30)
    put(folder / ".ipynb_checkpoints/a-checkpoint.png", 99)
    put(folder / "__MACOSX/c.png", 99)
    (folder / "._a.JPG").write_bytes(b"\0\5\26\7")
    (folder / "Thumbs.db").write_bytes(b"junk")
    (folder / "empty.png").touch()
    Image.fromarray(random_images(1, 64, 64, 3)[0]).save(half := folder / "half.jpg")
    half.write_bytes(half.read_bytes()[: half.stat().st_size // 2])
    return folder


@pytest.mark.parametrize("cache_gb", [0, 1])
@pytest.mark.parametrize("zipped", [False, True])
def test_good_images_in_order_and_bad_ones_named(messy, tmp_path, capsys, zipped, cache_gb):
    data = shutil.make_archive(tmp_path / "a", "zip", tmp_path, "messy") if zipped else messy
    images = opened(data, tmp_path, cache_gb=cache_gb)
    assert everything(images)[:, 0, 0, 0].tolist() == [10, 20, 30]
    assert images.classes == ()
    named = [line for line in capsys.readouterr().err.splitlines() if "skipping" in line]
    assert len(named) == 2
    assert "empty.png: it is empty" in "".join(named)
    assert "half.jpg: image file is truncated" in "".join(named)


def test_subfolders_are_classes_in_a_folder_and_in_its_zip(tmp_path):
    folder = write_classes(tmp_path / "pets", classes=("chien", "chat noir", "chat", "bébé"))
    (folder / "none").mkdir()
    put(folder / "chien/deeper/x.png", 5)
    loose = opened(folder, tmp_path)
    pixels = everything(loose)
    packed = opened(shutil.make_archive(tmp_path / "a", "zip", tmp_path, "pets"), tmp_path)
    assert loose.classes == packed.classes == ("bébé", "chat", "chat noir", "chien")
    assert loose.labels.tolist() == packed.labels.tolist() == [0, 1, 2, 2, 3, 3, 3]
    assert loose.fingerprint == packed.fingerprint
    np.testing.assert_array_equal(pixels, everything(packed))
    assert opened(folder, tmp_path, conditional=False).labels is None


def test_a_zip_from_macos_keeps_its_accents(tmp_path):
    archive = tmp_path / "a.zip"
    shutil.make_archive(tmp_path / "a", "zip", write_classes(tmp_path / "d", classes=("a", "XX")))
    archive.write_bytes(archive.read_bytes().replace(b"XX/", "é/".encode()))
    assert opened(archive, tmp_path).classes == ("a", "é")


def test_a_damaged_member_of_a_zip_is_skipped(tmp_path, capsys):
    put(tmp_path / "a.bmp", 7)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "a.bmp", "bad.bmp")
        archive.write(tmp_path / "a.bmp", "good.bmp")
    path.write_bytes(path.read_bytes().replace(b"\7" * 9, b"\1" * 9, 1))
    assert len(opened(path, tmp_path)) == 1
    assert "bad.bmp: Bad CRC" in capsys.readouterr().err


def test_links_are_followed_but_not_in_circles(tmp_path, capsys):
    put(tmp_path / "elsewhere/a.png", 1)
    (data := tmp_path / "data").mkdir()
    (data / "linked").symlink_to(tmp_path / "elsewhere")
    (data / "circle").symlink_to(data)
    (data / "broken.png").symlink_to(tmp_path / "gone.png")
    assert len(opened(data, tmp_path)) == 1
    assert "broken.png" in capsys.readouterr().err


def test_the_cache_is_reused_until_a_file_changes(tmp_path, capsys):
    put(tmp_path / "data/a.png", 1)
    opened(tmp_path / "data", tmp_path)
    assert "reading" in capsys.readouterr().err
    opened(tmp_path / "data", tmp_path)
    assert "reading" not in capsys.readouterr().err
    put(tmp_path / "data/a.png", 200)
    assert everything(opened(tmp_path / "data", tmp_path)).max() == 200
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_a_file_that_goes_bad_later_is_no_crash(messy, tmp_path, capsys):
    images = opened(messy, tmp_path, cache_gb=0)
    (messy / "a.JPG").unlink()
    assert everything(images)[:, 0, 0, 0].tolist() == [20, 20, 30]
    assert "a.JPG" in capsys.readouterr().err


def test_only_a_few_bytes_are_held_for_each_file(tmp_path):
    put(tmp_path / "a.png", 1)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for index in range(500):
            archive.write(tmp_path / "a.png", f"{index:08d}.png")
    assert len(pickle.dumps(opened(tmp_path / "a.zip", tmp_path))) < 500 * 100


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d/notes.txt", b"", "no image files"),
        ("d/a.png", b"junk", "none of the image files"),
        ("d.zip", b"junk", "damaged"),
        ("d.rar", b"", "not a folder, an image, or a .zip"),
        ("d.tar", b"junk", "no image files"),
        ("d.parquet", b"junk", "d.parquet is damaged"),
        ("d.npy", b"junk", "does not hold a NumPy array"),
    ],
)
def test_data_without_images_is_an_error(tmp_path, name, content, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        opened(tmp_path / name.split("/")[0], tmp_path)


def test_less_usual_suffixes_are_read_and_other_types_are_counted(tmp_path, capsys):
    put(tmp_path / "data/a.pnm", 50)
    put(tmp_path / "data/b.j2k", 60)
    (tmp_path / "data/c.dcm").touch()
    assert everything(opened(tmp_path / "data", tmp_path))[:, 0, 0, 0].tolist() == [50, 60]
    assert "1 .dcm" in capsys.readouterr().err


def test_further_pages_and_frames_are_not_dropped_in_silence(tmp_path, capsys):
    preview, page = (Image.new("RGB", (side, side), "red") for side in (4, 8))
    put(tmp_path / "data/photo.tif", 50, save_all=True, append_images=[preview])
    put(tmp_path / "data/film.gif", 60, save_all=True, append_images=[page])
    assert everything(opened(tmp_path / "data", tmp_path))[:, 0, 0, 0].tolist() == [60, 50]
    assert "film.gif" in capsys.readouterr().err
    put(tmp_path / "data/stack.tif", 70, save_all=True, append_images=[page])
    assert everything(opened(tmp_path / "data", tmp_path))[:, 0, 0, 0].tolist() == [60, 50, 70, 255]
