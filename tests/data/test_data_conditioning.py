"""Conditioning stays with its image, through crops and flips."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from PIL import Image

from dvdp.data.conditioning import Field, read_conditioning
from image_files import opened, png, write_files, write_tar
from small_runs import random_images

IMAGES = random_images(4, 16, 24, 3)
RED = IMAGES[..., 0]
UNET = ("embedding", "hint")


def as_arrays(root, maps):
    np.savez(root.with_suffix(".npz"), images=IMAGES, red=maps)
    return root.with_suffix(".npz")


def as_dataset(root, maps):
    return [
        {"image": Image.fromarray(i), "red": torch.tensor(m)}
        for i, m in zip(IMAGES, maps, strict=True)
    ]


def as_shard(root, maps):
    members = {f"{n}.png": png(image) for n, image in enumerate(IMAGES)}
    return write_tar(root / "a.tar", members | {f"{n}.red.npy": m for n, m in enumerate(maps)})


def as_files(root, maps):
    write_files(root / "maps", maps)
    rows = [{"file_name": f"{n}.png", "red_file_name": f"maps/{n}.png"} for n in range(4)]
    (write_files(root, IMAGES) / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return root


@pytest.mark.parametrize("make", [as_arrays, as_dataset, as_shard, as_files])
@pytest.mark.parametrize(
    "framing", [{"size": (16, 24)}, {"size": 16}, {"crop": "random"}, {"resize": 16}], ids=str
)
@pytest.mark.parametrize("times", [1, 2])
def test_a_map_is_cropped_and_mirrored_with_its_image(make, framing, times, tmp_path):
    data = make(tmp_path / "data", RED.repeat(times, 1).repeat(times, 2))
    images = opened(data, tmp_path, UNET, condition=["red"], **framing)
    torch.manual_seed(0)
    pixels, _, conditioning = images.batch(np.arange(8) % 4, np.arange(8) < 3)
    red = pixels[:, :1] / 255 if pixels.dtype == torch.uint8 else (pixels[:, :1] + 1) / 2
    expected = red.repeat_interleave(times, 2).repeat_interleave(times, 3)
    assert (len(images), images.conditioning["hint"].is_map) == (4, True)
    torch.testing.assert_close(conditioning["hint"], expected)


def test_a_low_resolution_input_follows_a_random_crop(tmp_path):
    small = np.random.default_rng(0).random((3, 2, 8, 12), np.float32)
    np.savez(tmp_path / "a.npz", images=small.repeat(2, 2).repeat(2, 3), small=small)
    images = opened(tmp_path / "a.npz", tmp_path, ["small"], crop="random")
    torch.manual_seed(0)
    pixels, _, conditioning = images.batch(np.arange(9) % 3, np.arange(9) < 4)
    expected = torch.nn.functional.avg_pool2d(pixels + 1, 2) / 2
    torch.testing.assert_close(conditioning["small"], expected)


def test_several_maps_share_the_hint(tmp_path):
    members = {"0.png": png(IMAGES[0]), "0.mask.npy": RED[0] > 99, "0.seen.png": png(IMAGES[0])}
    shard = write_tar(tmp_path / "a.tar", members)
    images = opened(shard, tmp_path, UNET, condition="mask,seen", crop="random")
    pixels, _, found = images.batch(np.zeros(2, int), np.arange(2) < 1)
    torch.testing.assert_close(found["hint"], torch.cat([pixels[:, :1] > 99, pixels / 255], 1))
    stored = json.dumps({"conditioning": {"hint": asdict(images.conditioning["hint"])}})
    assert Field.all_of(json.loads(stored)) == images.conditioning


def test_classes_in_a_map_are_never_blended(tmp_path):
    images = opened(as_arrays(tmp_path / "a", RED // 128 * 100), tmp_path, ["red"])
    found = images.batch(np.arange(4), np.ones(4, bool)).conditioning["red"]
    assert (found.shape, found.dtype) == ((4, 1, 8, 8), torch.int64)
    assert found.unique().tolist() == [0, 100]


def test_a_datasets_tensors_are_used_and_its_bookkeeping_is_reported(tmp_path, capsys):
    tokens = torch.randn(4, 5, 6)
    data = [
        {"image": i, "tokens": t, "id": 7, "path": "a"} for i, t in zip(IMAGES, tokens, strict=True)
    ]
    for takes, name in (((), "tokens"), (["encoder_hidden_states"], "encoder_hidden_states")):
        conditioning = opened(data, tmp_path, takes).batch(np.arange(4), np.ones(4, bool))[2]
        torch.testing.assert_close(conditioning, {name: tokens})
        assert "not using id, path" in capsys.readouterr().err
    assert opened(data, tmp_path, condition="none").conditioning == {}


def test_an_archives_arrays_are_used_if_they_are_named(tmp_path, capsys):
    age, dose = np.arange(4), np.arange(8).reshape(4, 2) / 2
    np.savez_compressed(path := tmp_path / "a.npz", images=IMAGES, age=age, dose=dose)

    def found(*arguments, **settings):
        return opened(path, tmp_path, *arguments, **settings).conditioning_at(np.arange(4))

    assert found(UNET) == {}
    assert "not using age, dose" in capsys.readouterr().err
    np.testing.assert_equal(found(["age"]), {"age": age})
    np.testing.assert_equal(found(condition="y=dose"), {"y": dose})
    np.testing.assert_equal(found(UNET, condition="age,dose"), {"embedding": np.c_[age, dose]})


@pytest.mark.parametrize(
    "text", ["[1.0, -2.5, 3e-1]", "[ 1.  -2.5  0.3]", "[ 1.00e+00 -2.50e+00\n  3.00e-01]"]
)
def test_vectors_may_be_written_out_in_a_cell(text, tmp_path):
    data = write_files(tmp_path / "data", IMAGES[:1])
    (data / "metadata.csv").write_text(f'file_name,embedding\n0.png,"{text}"')
    found = opened(data, tmp_path, UNET).conditioning_at(np.arange(1))
    np.testing.assert_allclose(found["embedding"], [[1, -2.5, 0.3]])


def test_a_decimal_comma_is_read_unless_it_may_group_thousands(tmp_path, capsys):
    data = write_files(tmp_path / "data", IMAGES[:3])
    (data / "metadata.csv").write_text("file_name;age\n0.png;7,5\n1.png;0,125\n2.png;1,250")
    images = opened(data, tmp_path, condition=["age"])
    assert images.conditioning_at(np.arange(len(images)))["age"].tolist() == [7.5, 0.125]
    assert "2.png: its age: expected numbers or an image, got '1,250'" in capsys.readouterr().err


def test_a_map_of_another_shape_than_its_image_is_left_out(tmp_path, capsys):
    data = as_files(tmp_path / "data", [*RED[:3], RED[3, :, :16]])
    assert len(opened(data, tmp_path, condition=["red"])) == 3
    assert "3.png: its red is 16×16, and it is 16×24" in capsys.readouterr().err


def test_conditioning_for_sampling_is_read_as_in_training(tmp_path):
    images = opened(as_files(tmp_path / "data", RED), tmp_path, UNET, condition=["red"])
    expected, field = images.conditioning_at(np.arange(4))["hint"], images.conditioning["hint"]
    np.save(tmp_path / "all.npy", RED)
    for path in (tmp_path / "data/maps", tmp_path / "all.npy"):
        np.testing.assert_array_equal(read_conditioning(path, field), expected)
    np.testing.assert_array_equal(
        read_conditioning(tmp_path / "data/maps/2.png", field), expected[2:3]
    )
