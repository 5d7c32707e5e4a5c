import numpy as np
import pytest
import torch

from dvdp.data.sources import open_images
from dvdp.training.batches import Batches, stage_of_step
from small_runs import random_images, small_config


def batches(count, rank=0, ranks=1, **settings):
    config = small_config(**settings)
    return Batches(open_images(random_images(count), config, None), config, rank, ranks)


@pytest.mark.parametrize("count", [1, 3, 10, 64])
def test_each_epoch_holds_each_image_once(count):
    source = batches(count)
    epochs = np.concatenate([source.indices(step) for step in range(count)]).reshape(4, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert count < 10 or len(np.unique(epochs, axis=0)) == 4


def test_a_batch_of_many_epochs_is_the_same_stretch_as_many_batches():
    source = batches(7, batch_size=3)
    pieces = np.concatenate([source.indices(step) for step in range(100, 200)])
    assert batches(7, batch_size=300).indices(1).tolist() == pieces.tolist()


def test_ranks_split_the_batch_that_one_would_take():
    for step in (7, 0, 10**9):
        shares = [batches(10, rank, 2).indices(step) for rank in range(2)]
        assert np.concatenate(shares).tolist() == batches(10).indices(step).tolist()


def test_a_batch_depends_on_seed_and_step_alone():
    source = batches(10, flip=True)
    in_order = [source[step][0] for step in range(6)]
    assert torch.equal(batches(10, flip=True)[5][0], in_order[5])
    assert not torch.equal(batches(10, flip=True, seed=2**32)[5][0], in_order[5])


@pytest.mark.parametrize(("flip", "share"), [(False, 0), (True, 0.5)])
def test_flips_mirror_left_and_right(flip, share):
    batch = batches(1, flip=flip, batch_size=1000)[0][0]
    image = torch.from_numpy(random_images(1)).permute(0, 3, 1, 2)
    same, mirrored = ((batch == view).flatten(1).all(1) for view in (image, image.flip(3)))
    assert batch.dtype == torch.uint8
    assert (same ^ mirrored).all()
    assert mirrored.float().mean().item() == pytest.approx(share, abs=0.05)


def test_every_round_holds_each_stage_in_a_random_order():
    rounds = np.array([stage_of_step(0, step, 3) for step in range(300)]).reshape(-1, 3)
    assert (np.sort(rounds) == [0, 1, 2]).all()
    assert len(np.unique(rounds, axis=0)) == 6
