import random

import numpy as np
import pytest
import torch

from dvdp.cli import main
from dvdp.runs.class_names import ClassNames
from small_runs import train_small, write_classes

FOLDERS = sorted(map(str, range(12)))
ONE_TO_TEN = [str(number) for number in range(1, 11)]


@pytest.mark.parametrize(
    ("names", "label", "found"),
    [
        (FOLDERS, 2, "2"),
        (FOLDERS, "10", "10"),
        (ONE_TO_TEN, 3, "3"),
        (ONE_TO_TEN, 0, None),
        (["10", "20"], 1, None),
        (["01", "02", "03"], 2, "02"),
        (["-1", "1"], -1, "-1"),
        (["0.5", "1.5"], 1, None),
        (["1", "2", "other"], 0, None),
        (["0", "1", "other"], 2, "other"),
        (["cat", "dog"], 1, "dog"),
        (["cat", "dog"], "1", "dog"),
        (["cat", "dog"], 2, None),
        (["cat", "dog"], -1, None),
        (["cat", "dog"], True, None),
        (["cat", "dog"], 1.0, None),
        (["crane", "crane"], "crane", None),
    ],
)
def test_a_class_is_found_by_its_name_or_else_by_its_place(names, label, found):
    if found is None:
        with pytest.raises(ValueError, match=r"unknown class|name of 2 classes"):
            ClassNames(names).place_of(label)
    else:
        assert names[ClassNames(names).place_of(label)] == found


def test_the_numbers_that_are_written_read_back_as_the_same_classes():
    generator = random.Random(0)
    for pattern in ("{}", "{:03}", "n{}") * 30:
        values = generator.sample(range(-3, 20), generator.randint(1, 15))
        classes = ClassNames([pattern.format(value) for value in values])
        assert [*map(classes.place_of, classes.numbers())] == [*range(len(values))]


def test_a_run_takes_and_writes_numbers_as_names(tmp_path):
    data = write_classes(tmp_path / "data", classes=("1", "10", "2"))
    run = train_small(data, tmp_path / "run", steps=2, lr=0.05)
    places = torch.tensor([run.classes.index(name) for name in ("2", "10")])
    expected = run.process.sample(run.model, (2, 3, 8, 8), steps=4, seed=0, labels=places)
    for labels in ([2, "10"], torch.tensor([2, 10]), np.array([2, 10]), [np.int64(2), 10]):
        assert torch.equal(run.sample(2, labels=labels), expected)
    with pytest.raises(ValueError, match="unknown class 0"):
        run.sample(1, labels=[2, 0])

    npz = tmp_path / "samples.npz"
    assert not main(["sample", str(tmp_path / "run"), "--npz", str(npz), "--count", "3"])
    assert np.load(npz)["arr_1"].tolist() == [int(name) for name in run.classes]
