from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dvdp import Guided, Process
from unets import random_unet


class Labelled(nn.Module):
    null_label, reduction = 9, 8

    def forward(self, u, t, labels, shift=None):
        per_sample = labels + t / 1000 + (0 if shift is None else shift)
        return u * per_sample.view(-1, 1, 1, 1)


@pytest.mark.parametrize("scale", [0, 1, 2.5])
def test_guidance_extrapolates_from_the_null_label(scale):
    model, u = Labelled(), torch.arange(12.0).view(3, 1, 2, 2)
    t, labels, shift = torch.tensor([5, 50, 500]), torch.tensor([0, 1, 2]), torch.arange(3) / 4
    free, conditional = (model(u, t, y, shift) for y in (torch.full((3,), 9), labels))
    guided = Guided(model, scale)(u, t, labels, shift=shift)
    assert_close(guided, free + scale * (conditional - free))


def test_guidance_keeps_the_size_check():
    with pytest.raises(ValueError, match="multiples of 32"):
        Process().sample(Guided(Labelled(), 2), (1, 1, 16, 16), labels=torch.tensor([0]))


def test_guidance_needs_a_null_label():
    with pytest.raises(ValueError, match="null_label"):
        Guided(nn.Identity(), 2)


@pytest.mark.parametrize("scale", [1e40, -1001, float("nan"), float("inf")])
def test_guidance_has_a_limit(scale):
    with pytest.raises(ValueError, match="±1000"):
        Guided(Labelled(), scale)


def test_the_loss_trains_the_null_label():
    torch.manual_seed(0)
    unet = random_unet(classes=2, multipliers=(1,), attention_levels=())
    Process(()).loss(unet, torch.zeros(64, 3, 2, 2), labels=torch.arange(64) % 2).backward()
    assert unet.label.weight.grad[unet.null_label].any()


@pytest.mark.parametrize(
    ("mode", "options", "share"),
    [
        ("train", {}, 0.1),
        ("wrapped", {}, 0.1),
        ("train", {"label_dropout": 0}, 0),
        ("eval", {}, 0),
        ("no_grad", {}, 0),
        ("eval", {"label_dropout": 0.5}, 0.5),
        ("train", {"t": torch.arange(4000) % 1000 + 1}, 0.1),
    ],
)
@pytest.mark.parametrize("shape", [(4000,), ()])
def test_labels_are_dropped_in_training(mode, options, share, shape):
    model, seen, labels = Labelled().train(mode != "eval"), [], torch.zeros(shape, dtype=torch.long)
    model.reduction, state = 1, torch.get_rng_state()
    model.register_forward_pre_hook(
        lambda _, inputs, named: seen.append(named["labels"].expand(len(inputs[0]))),
        with_kwargs=True,
    )
    with torch.set_grad_enabled(mode != "no_grad"):
        Process().loss(
            partial(model) if mode == "wrapped" else model,
            torch.zeros(4000, 1, 4, 4),
            generator=torch.Generator().manual_seed(0),
            labels=labels,
            **options,
        )
    assert torch.cat(seen).eq(9).float().mean() == pytest.approx(share, rel=0.15)
    assert not labels.any()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("rate", "cause"), [(0.1, "needs a tensor of labels"), (2, "0 and 1")])
def test_label_dropout_is_never_ignored(rate, cause):
    with pytest.raises(ValueError, match=cause):
        Process().loss(Labelled(), torch.zeros(1, 1, 32, 32), label_dropout=rate)
