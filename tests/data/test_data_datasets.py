import random

import numpy as np
import pytest
import torch
from PIL import Image

import dvdp
from dvdp.data.sources import open_images
from small_runs import SMALL, assert_same_state, random_images, small_config, train_small

BYTES = random_images(3)
TENSORS = torch.from_numpy(BYTES).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    "dataset",
    [
        list(TENSORS),
        list(TENSORS / 255),
        torch.utils.data.TensorDataset(TENSORS / 127.5 - 1),
        [(image, 0) for image in BYTES],
        [{"image": Image.fromarray(image)} for image in BYTES],
    ],
    ids=["bytes", "0 to 1", "-1 to 1", "pairs", "dicts of PIL"],
)
def test_usual_kinds_of_item(tmp_path, dataset):
    images = open_images(dataset, small_config(), tmp_path)
    batch, labels, _ = images.batch(np.arange(3), np.zeros(3, bool))
    batch = batch / 127.5 - 1 if batch.dtype == torch.uint8 else batch
    torch.testing.assert_close(batch, TENSORS / 127.5 - 1)
    assert labels is None


def test_items_of_mixed_sizes_share_one_scale(tmp_path):
    dataset = [np.full((side, side, 3), 255, np.uint8) for side in (8, 16)]
    batch, _ = open_images(dataset, small_config(), tmp_path).read(np.arange(2))
    np.testing.assert_allclose(batch, 1, atol=1e-6)


def test_classes_are_counted_on_request(tmp_path):
    dataset = list(zip(TENSORS, torch.tensor([2, 0, 1]), strict=True))
    images = open_images(dataset, small_config(conditional=True), tmp_path)
    assert images.classes == ("0", "1", "2")
    assert images.read(np.arange(3))[1].tolist() == [2, 0, 1]


class Jittered(torch.utils.data.Dataset):
    classes = ("odd", "even")

    def __len__(self):
        return 3

    def __getitem__(self, index):
        jitter = random.random() * np.random.rand() * torch.rand(())
        return (TENSORS[index] / 127.5 - 1) * (1 - jitter / 2), index % 2


def test_random_transforms_resume_exactly_with_any_workers(tmp_path):
    run = train_small(Jittered(), tmp_path / "whole", steps=4)
    train_small(Jittered(), tmp_path / "parts", steps=2, workers=2)
    train_small(Jittered(), tmp_path / "parts", steps=4, workers=1, resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    assert run.classes == ("odd", "even")


def test_tensors_keep_their_own_size(tmp_path):
    settings = {name: value for name, value in SMALL.items() if name != "size"}
    run = dvdp.train(list(torch.rand(2, 5, 8, 12)), tmp_path, steps=1, **settings)
    assert run.sample(1).shape == (1, 5, 8, 12)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [([], "empty"), (iter(TENSORS), "a length and an index"), (["a.png"], "items must be images")],
)
def test_bad_datasets_are_refused(tmp_path, dataset, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train_small(dataset, tmp_path / "run")
