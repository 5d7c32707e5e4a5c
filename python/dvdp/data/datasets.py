"""Images from a user's `torch.utils.data.Dataset`, or anything else with a length and an index."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Subset

from dvdp.common.config import TrainConfig
from dvdp.common.progress import progress_bar, say
from dvdp.data.arrays import as_numpy, channels_first, fit_arrays
from dvdp.data.image_input import MODES, Picture
from dvdp.data.images import Images, Reading
from dvdp.data.labels import check_folders, class_columns, label_values, number_labels
from dvdp.data.ranges import BYTES, USUAL, Extent, Survey, depth_of, range_of_later, scaled

_PROBED_ITEMS = 64
_IMAGE_KEYS = ("image", "images", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels")
# Places within an image, spread by the golden ratio so that they follow no row or column.
_PROBED_PLACES = np.arange(64).reshape(2, 32) * 0.6180339887 % 1


class _Item(NamedTuple):
    image: np.ndarray | Image.Image
    label: Any
    unused: list[str]


@contextmanager
def _seeded_like_torch() -> Iterator[None]:
    """Makes transforms that draw from NumPy or `random` as repeatable as torch's own."""
    saved = random.getstate(), np.random.get_state()
    seed = int(torch.randint(2**32, ()))
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])


@contextmanager
def _same_draws() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with _seeded_like_torch():
            yield


def _split(item: Any, label_keys: Sequence[str] = _LABEL_KEYS) -> _Item:
    image, label, unused = item, None, []
    if isinstance(item, Mapping):
        keys = [next((k for k in usual if k in item), None) for usual in (_IMAGE_KEYS, label_keys)]
        image, label = item.get(keys[0], item), item.get(keys[1])
        unused = [repr(key) for key in item if key not in keys]
    elif isinstance(item, tuple | list):
        image, label = (*item, None, None)[:2]
        unused = [f"element {place}" for place in range(2, len(item))]
    if isinstance(image, torch.Tensor):
        image = as_numpy(image)
    if not isinstance(image, np.ndarray | Image.Image):
        raise TypeError(
            "a dataset's items must be images (tensors, arrays or PIL), (image, label) pairs, "
            f"or dicts with 'image' and perhaps 'label'; got {type(image).__name__}"
        )
    return _Item(image, label, unused)


def _values_of(labels: Iterable[Any]) -> np.ndarray:
    rows = [as_numpy(label).ravel() for label in labels]
    if len({row.shape for row in rows}) > 1:
        rows = [np.array([None])]
    values = label_values(np.stack(rows), "the dataset's labels")
    return values.astype(np.int64) if values.dtype == bool else values


def _as_chw(image: np.ndarray, layout: str | None) -> np.ndarray:
    if image.ndim not in (2, 3):
        raise ValueError(f"a dataset's images must have two or three axes, got {image.shape}")
    if image.ndim == 2:
        return image[None]
    return image if channels_first(image.shape, layout) else image.transpose(2, 0, 1)


def _check(dataset: Any) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            "data must be a path, an array, or a Dataset with a length and an index, "
            f"got {type(dataset).__name__}"
        )
    if not len(dataset):
        raise ValueError("the dataset is empty")


def item_size(dataset: Any, layout: str | None) -> tuple[int, ...] | None:
    """The size of a dataset's tensors, which its transform chose. None for PIL images."""
    _check(dataset)
    image = _split(dataset[0]).image
    return _as_chw(image, layout).shape[1:] if isinstance(image, np.ndarray) else None


class DatasetImages(Images):
    def __init__(self, dataset: Any, config: TrainConfig, reading: Reading) -> None:
        _check(dataset)
        self._dataset, self._layout = dataset, config.layout
        self._first_rules = reading.first_rules
        self.fingerprint = f"{len(dataset)} items"
        whole = dataset
        while isinstance(whole, Subset) and not hasattr(whole, "classes"):
            whole = whole.dataset
        whole = dataset if reading.first_rules else whole
        columns = {} if reading.first_rules else class_columns(whole)
        self._label_keys = ("label",) if reading.first_rules else (*_LABEL_KEYS, *columns)

        first = self._item(0)
        ignored = {repr(key) for key in self._label_keys if config.conditional is False}
        if (unused := [k for k in first.unused if k not in ignored]) and not reading.first_rules:
            raise ValueError(
                f"the dataset's items have {', '.join(unused)}, which would not be used: "
                "give only the image and its label"
            )
        channels = config.channels or 3
        if isinstance(first.image, np.ndarray):
            channels = len(_as_chw(first.image, config.layout))
        elif channels not in MODES:
            raise ValueError(f"PIL images have 1, 3 or 4 channels, not {channels}; use tensors")
        self.shape = (channels, config.size[0], config.size[1])

        probed = np.unique(np.linspace(0, len(self) - 1, _PROBED_ITEMS, dtype=int))
        survey = Survey(config.value_range, reading)
        with _same_draws():
            self._survey(survey, probed)
        self._given, self.unbounded = survey.given, survey.unbounded()
        first_pil = reading.first_rules and isinstance(first.image, Image.Image)
        self.ranges = USUAL if first_pil else survey.ranges()

        self._numbers: dict[str, int] | None = None  # if labels are not the classes' numbers
        if first.label is not None and config.conditional is not False:
            names = getattr(whole, "classes", None)
            if names is None and columns:
                names = columns[min(columns, key=self._label_keys.index)]
            self._find_classes(names, whole, config, reading)
        if not reading.first_rules:
            self.facts = {"probes": self._probes(probed)}

    def __len__(self) -> int:
        return len(self._dataset)

    def _item(self, index: int) -> _Item:
        return _split(self._dataset[index], self._label_keys)

    def _survey(self, survey: Survey, probed: np.ndarray) -> None:
        """Looks at the `probed` items, and at more for as long as all are blank."""
        for count, index in enumerate(chain(probed.tolist(), range(len(self)))):
            if count >= len(probed) and any(e.low < e.high for e in survey.extents.values()):
                return
            image = self._item(index).image
            values = image if isinstance(image, np.ndarray) else Picture.of(image).values()
            survey.add(depth_of(values.dtype), Extent.of(values))

    def _find_classes(self, names: Any, whole: Any, config: TrainConfig, reading: Reading) -> None:
        if names is not None:
            self.classes = tuple(map(str, names))
            if hasattr(whole, "root") and not reading.first_rules:  # torchvision's ImageFolder
                check_folders(self.classes, Path(whole.root))
        elif config.conditional:
            indices = progress_bar("counting classes", range(len(self)))
            with _same_draws():
                labels = _values_of(self._item(index).label for index in indices)
            self.classes = number_labels(labels, reading)[0]
            if set(self.classes) < set(reading.classes):
                self.classes = reading.classes
            self._numbers = {name: number for number, name in enumerate(self.classes)}
        else:
            say("no classes: the dataset's labels are used only with conditional=True")

    def _probes(self, probed: np.ndarray) -> list[float] | None:
        """A summary of some items, or None if their randomness is not ours to repeat."""

        def summary(indices: Iterable[int]) -> list[float]:
            numbers = []
            for index in indices:
                with _same_draws():
                    (pixels,), labels = self.read(np.array([index]))
                pixels = scaled(pixels, USUAL[BYTES]) if pixels.dtype == np.uint8 else pixels
                means = pixels.flat[(_PROBED_PLACES * pixels.size).astype(int)].mean(1, float)
                numbers += means.round(3).tolist()
                if labels is not None and len(self.classes) > 1:
                    numbers += labels.tolist()
            return numbers

        first = summary(probed)
        # A small dataset is read more often, so that a random flip cannot hide.
        repeats = range(-(-_PROBED_ITEMS // len(probed)))
        return first if all(summary(probed) == first for _ in repeats) else None

    def _fit(self, image: np.ndarray | Image.Image) -> np.ndarray:
        if isinstance(image, Image.Image):
            picture = Picture.of(image)
            if self._first_rules or (picture.deep is None and self.ranges == {BYTES: USUAL[BYTES]}):
                return picture.as_bytes(self.shape)
            bounds = range_of_later(picture.values(), self.ranges, self._given)
            return picture.as_floats(self.shape, bounds)
        image = _as_chw(image, self._layout)
        if len(image) != self.shape[0]:
            raise ValueError(f"it has {len(image)} channels, and the first has {self.shape[0]}")
        if self._first_rules:
            bounds = self.ranges.get(depth_of(image.dtype), USUAL[BYTES])
        else:
            bounds = range_of_later(image, self.ranges, self._given)
        return fit_arrays(image[None], bounds, self.shape[1:])[0]

    def _number(self, label: Any) -> int:
        value = _values_of([label]).item()
        if self._numbers is None and isinstance(value, int):
            number = value
        else:
            numbers = self._numbers or {name: n for n, name in enumerate(self.classes)}
            number = numbers.get(value.decode() if isinstance(value, bytes) else str(value), -1)
        if not 0 <= number < len(self.classes):
            raise ValueError(f"its label {value!r} is none of the {len(self.classes)} classes")
        return number

    def read(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        with _seeded_like_torch():
            items = [self._item(index) for index in indices.tolist()]
        images, labels = [], []
        for index, item in zip(indices, items, strict=True):
            try:
                images.append(self._fit(item.image))
                labels.append(self._number(item.label) if self.classes else 0)
            except ValueError as error:
                raise ValueError(f"item {index} of the dataset: {error}") from error
        if any(image.dtype != np.uint8 for image in images):
            images = [scaled(i, USUAL[BYTES]) if i.dtype == np.uint8 else i for i in images]
        return np.stack(images), np.array(labels, np.int64) if self.classes else None
