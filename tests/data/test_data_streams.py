import random
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import dvdp
from dvdp.training.batches import load_batches
from image_files import opened
from small_runs import assert_same_state, small_config, train_small


class Shuffled(IterableDataset):
    """Each image is filled with its own number."""

    classes = ("even", "odd")

    def __init__(self, numbers=range(100, 170), shuffle=random.shuffle):
        self.numbers, self.shuffle, self.given = numbers, shuffle, 0

    def __iter__(self):
        self.shuffle(numbers := list(self.numbers))
        for number in numbers:
            self.given += 1
            yield np.full((8, 8), number, np.uint8), number % 2


def numbers_seen(stream, tmp_path, steps, rank=0, ranks=1, largest=lambda *values: values):
    images = opened(stream, tmp_path)
    place = SimpleNamespace(rank=rank, count=ranks, largest=largest)
    batches = load_batches(images, small_config(batch_size=10), place, steps)
    return np.stack([batch.images[:, 0, 0, 0] for batch in batches])


def test_every_pass_has_each_item_once_in_a_new_order(tmp_path):
    passes = numbers_seen(Shuffled(), tmp_path, range(21)).reshape(3, 70)
    assert (np.sort(passes) == np.arange(100, 170)).all()
    assert len({*map(tuple, passes)}) == 3


@pytest.mark.parametrize("step", [3, 7, 8, 14, 100])
def test_resuming_finds_its_place_within_two_passes(step, tmp_path):
    expected = numbers_seen(Shuffled(), tmp_path, range(step + 2))[step:]
    found = numbers_seen(stream := Shuffled(), tmp_path, range(step, step + 2))
    np.testing.assert_array_equal(found, expected)
    assert stream.given <= 2 * 64 + 3 * 70


def test_ranks_share_out_one_stream_and_leave_their_own_whole(tmp_path):
    alone = numbers_seen(Shuffled(), tmp_path, range(9))
    shares = [numbers_seen(Shuffled(), tmp_path, range(2, 9), rank, 2) for rank in range(2)]
    np.testing.assert_array_equal(np.hstack(shares), alone[2:])
    own = numbers_seen(Shuffled(), tmp_path, range(18), 1, 2, lambda *values: (1, 0))
    np.testing.assert_array_equal(own.ravel(), alone.ravel())


class Endless(IterableDataset):
    def __iter__(self):
        return ({"image": torch.rand(3, 8, 8)} for _ in count())


@pytest.mark.parametrize("make", [Shuffled, Endless, lambda: DataLoader(Shuffled(), None)])
def test_a_run_on_a_stream_resumes_exactly(make, tmp_path):
    run = train_small(make(), tmp_path / "whole", steps=3, batch_size=32, flip=True)
    train_small(make(), tmp_path / "parts", steps=2, batch_size=32, flip=True)
    dvdp.train(make(), tmp_path / "parts", steps=3, resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    assert run.classes == (() if make is Endless else Shuffled.classes)


def test_another_stream_is_noticed_and_then_read_from_its_start(tmp_path):
    train_small(Shuffled(), tmp_path, steps=50)
    with pytest.raises(ValueError, match="--new-data"):
        dvdp.train(Shuffled(range(20, 250)), tmp_path, steps=51, resume=True)
    for steps in (51, 52):
        stream = Shuffled(range(20, 250))
        dvdp.train(stream, tmp_path, steps=steps, resume=True, new_data=steps == 51)
        assert stream.given == 3 * 64


def test_a_stream_that_cannot_be_repeated_says_so(tmp_path, capsys):
    opened(Shuffled(shuffle=np.random.default_rng(0).shuffle), tmp_path)
    assert "resuming will not be exact" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stream", "settings", "message"),
    [
        (Shuffled(()), {}, "empty"),
        (Shuffled(), {"workers": 2}, "DataLoader"),
        (Shuffled(), {"holdout": 2}, "val_data"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(stream, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train_small(stream, tmp_path, **settings)
