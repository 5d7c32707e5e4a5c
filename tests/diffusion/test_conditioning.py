import pytest
import torch
from torch.nn.functional import avg_pool2d
from torch.testing import assert_close

import dvdp
from dvdp import Guided, Process

SHAPE = (3, 2, 8, 16)


def rand(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).double()


def prompted(u, t, text, extra=None, hint=None):
    """Each input changes the result, and each image sees only its own."""
    per_image = text.mean((1, 2)) + t / 1000 + (0 if extra is None else extra["pooled"].sum(1))
    return u * per_image.view(-1, 1, 1, 1) + (0 if hint is None else hint)


@pytest.mark.parametrize("job", ["loss", "sample", "bound"])
def test_what_has_the_images_size_is_brought_to_each_stage(job):
    row = torch.arange(3).view(3, 1, 1, 1)
    mask, hint, classes = row + rand(3, 1, 8, 16), rand(1, 3, 64, 128), (rand(3, 8, 16) * 9).long()
    text, small, sides = rand(3, 8, 16), rand(3, 1, 4, 8), set()

    def model(u, t, **given):
        factor, rows = 8 // u.shape[-2], given["rows"]
        assert_close(given["mask"], avg_pool2d(mask[rows], factor))
        assert_close(given["nested"]["hints"][0], avg_pool2d(hint, factor))
        assert torch.equal(given["classes"], classes[rows, ::factor, ::factor])
        assert torch.equal(given["text"], text[rows])
        assert torch.equal(given["small"], small[rows])
        sides.add(u.shape[-2])
        return u

    given = {"mask": mask, "nested": {"hints": [hint]}, "classes": classes, "text": text}
    given |= {"small": small, "rows": torch.arange(3)}
    if job == "loss":
        Process().loss(model, rand(*SHAPE), t=torch.tensor([900, 5, 400]), **given)
    elif job == "sample":
        Process().sample(model, SHAPE, steps=4, **given)
    else:
        dvdp.variational_bound(Process(), model, rand(*SHAPE), steps=4, **given)
    assert sides == {2, 4, 8}


@pytest.mark.parametrize(
    ("negative", "calls"),
    [(0.5, 1), (rand(1, 5, 4, seed=1), 1), (rand(3, 5, 4, seed=1), 1), (rand(1, 2, 4), 2)],
)
def test_guidance_extrapolates_from_an_unconditional_input(negative, calls):
    u, t, text, pooled = rand(*SHAPE), torch.tensor([5, 50, 500]), rand(3, 5, 4), rand(3, 2)
    sizes = []

    def model(u, t, **given):
        sizes.append(len(u))
        return prompted(u, t, **given)

    guided = Guided(model, 3, unconditional={"text": negative, "extra": {"pooled": 0}})
    found = guided(u, t, text=text, extra={"pooled": pooled}, hint=u)
    free = prompted(u, t, negative * torch.ones(3, 1, 1), hint=u)
    assert_close(found, free + 3 * (prompted(u, t, text, {"pooled": pooled}, u) - free))
    assert sizes == [6 // calls] * calls


def test_an_unconditional_image_follows_the_stages_too():
    text, hint, blank = rand(3, 5, 4), rand(*SHAPE), rand(*SHAPE, seed=1)
    options = {"steps": 4, "noise": rand(*SHAPE), "seed": 0, "text": text, "clip": False}
    process = Process(prediction="x0")
    found = process.sample(Guided(prompted, 2, {"hint": blank}), SHAPE, hint=hint, **options)
    assert_close(found, process.sample(prompted, SHAPE, hint=2 * hint - blank, **options))


def test_guidance_applies_only_in_its_interval_and_costs_nothing_outside():
    text, sizes = rand(3, 5, 4), {}

    def model(u, t, text):
        sizes[int(t[0])] = len(u)
        return prompted(u, t, text)

    def by_hand(u, t, text):
        scale = torch.where((t >= 299) & (t <= 599), 3, 1).view(-1, 1, 1)
        return prompted(u, t, scale * text)

    guided, process = Guided(model, 3, {"text": 0}, interval=(299, 599)), Process(prediction="v")
    options = {"steps": [1000, 600, 300, 100], "noise": rand(*SHAPE), "seed": 0, "text": text}
    assert_close(*(process.sample(m, SHAPE, **options) for m in (guided, by_hand)))
    assert sizes == {999: 3, 599: 6, 299: 6, 99: 3}
    u, t = rand(*SHAPE), torch.tensor([298, 400, 600])
    assert_close(guided(u, t, text=text), by_hand(u, t, text))


def test_dropout_blanks_an_images_inputs_together_and_spares_the_others():
    seen, count = {}, 4000

    def model(u, t, **given):
        seen.update(given)
        return u

    model.null_label = 9
    labels, text, ones = torch.zeros(count).long(), torch.ones(count, 2, 3), torch.ones(count)
    Process(()).loss(
        model,
        torch.zeros(count, 1, 2, 2),
        generator=torch.Generator().manual_seed(0),
        unconditional={"text": torch.full((2, 3), 7.0), "extra": {"pooled": 0}},
        labels=labels,
        text=text,
        extra={"pooled": ones, "size": ones},
        mask=ones,
    )
    dropped = seen["labels"] == 9
    assert dropped.float().mean() == pytest.approx(0.1, rel=0.15)
    assert torch.equal(seen["text"], text + 6 * dropped.view(-1, 1, 1))
    assert torch.equal(seen["extra"]["pooled"], 1.0 * ~dropped)
    assert seen["mask"] is seen["extra"]["size"] is ones


def test_mistakes_name_the_cause():
    u, t, text = rand(*SHAPE), torch.zeros(3), rand(3, 5, 4)
    with pytest.raises(ValueError, match="'txt', which the conditioning lacks"):
        Guided(prompted, 2, {"txt": 0})(u, t, text=text)
    with pytest.raises(ValueError, match="lower and a higher timestep"):
        Guided(prompted, 2, {"text": 0}, interval=(600, 300))
    with pytest.raises(ValueError, match="dropout needs text"):
        Process().loss(prompted, u, text=text, unconditional={"text": rand(1, 2, 4)})
