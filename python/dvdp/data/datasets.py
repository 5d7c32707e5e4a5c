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
from dvdp.data.arrays import channels_first, fit_arrays
from dvdp.data.columns import CAPTION_COLUMNS, asked_columns, choose_fields, named_column
from dvdp.data.conditioning import read_record, stacked
from dvdp.data.framing import Framing, Size
from dvdp.data.image_input import MODES, Picture, as_numpy
from dvdp.data.images import RULES, Examples, Images, Reading
from dvdp.data.labels import (
    LABEL_COLUMNS,
    check_folders,
    class_columns,
    label_values,
    number_labels,
)
from dvdp.data.ranges import BYTES, USUAL, Extent, Survey, depth_of, range_of_later, scaled

PROBED_ITEMS = 64
IMAGE_COLUMNS = (
    "image",
    "images",
    "img",
    "pixel_values",
    "latents",
    "latent",
    "jpg",
    "png",
    "webp",
)
_UNNAMED = "element"
# Places within an image, spread by the golden ratio so that they follow no row or column.
_PROBED_PLACES = np.arange(64).reshape(2, 32) * 0.6180339887 % 1


class _Item(NamedTuple):
    image: np.ndarray | Image.Image
    label: Any
    others: dict[str, Any]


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
def same_draws(seed: int = 0) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        with _seeded_like_torch():
            yield


def _split(item: Any, config: TrainConfig, label_keys: Sequence[str] = LABEL_COLUMNS) -> _Item:
    image, label, others = item, None, {}
    if isinstance(item, Mapping):
        # WebDataset adds `__key__` and `__url__`.
        others = {str(key): value for key, value in item.items() if str(key)[:2] != "__"}
        keys = [
            named_column(given, others, "an item")
            if given
            else next((k for k in usual if k in item), "")
            for given, usual in (
                (config.image_column, IMAGE_COLUMNS),
                (config.label_column, label_keys),
            )
        ]
        image, label = others.pop(keys[0], item), others.pop(keys[1], None)
    elif isinstance(item, tuple | list):
        image, *rest = item or [None]
        if config.text_encoder and rest and isinstance(rest[-1], str | list):
            others[CAPTION_COLUMNS[0]] = rest.pop()
        label = rest[0] if rest else None
        others |= {f"{_UNNAMED} {place}": value for place, value in enumerate(rest[1:], 2)}
    if isinstance(image, torch.Tensor):
        image = as_numpy(image)
    if not isinstance(image, np.ndarray | Image.Image):
        raise TypeError(
            "a dataset's items must be images (tensors, arrays or PIL), (image, label) pairs, "
            f"or dicts with 'image' and perhaps 'label'; got {type(image).__name__}"
        )
    return _Item(image, label, others)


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


def check_dataset(dataset: Any) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            "data must be a path, an array, a Dataset with a length and an index, or an "
            f"IterableDataset, got {type(dataset).__name__}"
        )
    if not len(dataset):
        raise ValueError("the dataset is empty")


def item_array(item: Any, config: TrainConfig) -> np.ndarray | None:
    """An item's image as (C, H, W), in the size that its transform chose. None for PIL images."""
    image = _split(item, config).image
    return _as_chw(image, config.layout) if isinstance(image, np.ndarray) else None


class DatasetImages(Images):
    def __init__(
        self, dataset: Any, config: TrainConfig, reading: Reading, whole: Any = None
    ) -> None:
        """`whole` is what names the classes, if that is not the dataset or what it is part of."""
        check_dataset(dataset)
        self._dataset, self._config, self._framing = dataset, config, Framing.of(config)
        self._first_rules = reading.first_rules
        self.fingerprint = f"{len(dataset)} items"
        whole = dataset if whole is None else whole
        while isinstance(whole, Subset) and not hasattr(whole, "classes"):
            whole = whole.dataset
        whole = dataset if reading.first_rules else whole
        columns = {} if reading.first_rules else class_columns(whole)
        self._label_keys = ("label",) if reading.first_rules else (*LABEL_COLUMNS, *columns)
        asked = {column for _, column in asked_columns(config)}
        self._label_keys = tuple(key for key in self._label_keys if key not in asked)

        first = self._item(0)
        unnamed = [key for key in first.others if key.startswith(f"{_UNNAMED} ")]
        if unnamed and reading.rules == RULES and reading.conditioning is None:
            raise ValueError(
                f"the dataset's items have {', '.join(unnamed)}, which would not be used: "
                "give only the image and its label, or a dict that names the conditioning"
            )
        channels = config.channels or 3
        if isinstance(first.image, np.ndarray):
            channels = len(_as_chw(first.image, config.layout))
        elif channels not in MODES:
            raise ValueError(f"PIL images have 1, 3 or 4 channels, not {channels}; use tensors")
        self.shape = (channels, config.size[0], config.size[1])

        probed, survey = self._probed(), Survey(config, reading)
        with same_draws():
            self._survey(survey, probed)
            self._condition(first, probed, reading)
        self._given, self.unbounded = survey.given, survey.unbounded()
        first_pil = reading.first_rules and isinstance(first.image, Image.Image)
        self.ranges = USUAL if first_pil else survey.ranges()
        self.units = survey.units(self.ranges)

        self._numbers: dict[str, int] | None = None  # if labels are not the classes' numbers
        if first.label is not None and config.conditional is not False:
            names = getattr(whole, "classes", None)
            if names is None and columns:
                keys = (config.label_column,) if config.label_column else self._label_keys
                names = next((columns[key] for key in keys if key in columns), None)
            self._find_classes(names, whole, config, reading)
        if not reading.first_rules:
            self.facts = {"probes": self._probes(probed)}

    def __len__(self) -> int:
        return len(self._dataset)

    def _probed(self) -> np.ndarray:
        return np.unique(np.linspace(0, len(self) - 1, PROBED_ITEMS, dtype=int))

    def _parts(self, item: Any) -> _Item:
        return _split(item, self._config, self._label_keys)

    def _item(self, index: int) -> _Item:
        return self._parts(self._dataset[index])

    def _every_item(self) -> Iterator[Any]:
        return (self._dataset[index] for index in range(len(self)))

    def _own_size(self, image: np.ndarray | Image.Image) -> Size:
        if isinstance(image, Image.Image):
            return Picture.of(image).size
        return _as_chw(image, self._config.layout).shape[1:]  # type: ignore[return-value]

    def _condition(self, first: _Item, probed: np.ndarray, reading: Reading) -> None:
        """An item's other tensors are there to be used. Its numbers and text often are not."""

        def probe(key: str) -> Iterator[tuple[Any, Size]]:
            items = map(self._item, probed.tolist())
            return ((item.others.get(key), self._own_size(item.image)) for item in items)

        columns = [key for key in first.others if key not in self._label_keys]
        values = first.others.items()
        meant = [k for k, v in values if isinstance(v, Image.Image) or getattr(v, "ndim", 0) > 0]
        self.conditioning = choose_fields(
            columns, probe, self._config, reading, "the dataset", meant
        )
        # A transform may move a map with its image, so that neither can be kept without the other.
        maps = any(field.is_map for field in self.conditioning.values())
        self.varies = maps or self._framing.random or self.stream is not None

    def _survey(self, survey: Survey, probed: np.ndarray) -> None:
        """Looks at the `probed` items, and at more for as long as all are blank."""
        for count, index in enumerate(chain(probed.tolist(), range(len(self)))):
            if count >= len(probed) and any(e.low < e.high for e in survey.extents.values()):
                return
            image = self._item(index).image
            values = image if isinstance(image, np.ndarray) else Picture.of(image).values()
            survey.add(depth_of(values.dtype), Extent.of(values), values.dtype)

    def _find_classes(self, names: Any, whole: Any, config: TrainConfig, reading: Reading) -> None:
        if names is not None:
            self.classes = tuple(map(str, names))
            if hasattr(whole, "root") and not reading.first_rules:  # torchvision's ImageFolder
                check_folders(self.classes, Path(whole.root))
        elif config.conditional or config.label_column or reading.classes:
            items = progress_bar("counting classes", self._every_item())
            with same_draws():
                labels = _values_of(self._parts(item).label for item in items)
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
                with same_draws():
                    (pixels,), labels, conditioning = self.examples(np.array([index]))
                pixels = scaled(pixels, USUAL[BYTES]) if pixels.dtype == np.uint8 else pixels
                means = pixels.flat[(_PROBED_PLACES * pixels.size).astype(int)].mean(1, float)
                numbers += means.round(3).tolist()
                if labels is not None and len(self.classes) > 1:
                    numbers += labels.tolist()
                for (value,) in conditioning.values():
                    numbers.append(len(value) if isinstance(value, str) else float(value.mean()))
            return numbers

        first = summary(probed)
        # A small dataset is read more often, so that a random flip cannot hide.
        repeats = range(-(-PROBED_ITEMS // len(probed)))
        return first if all(summary(probed) == first for _ in repeats) else None

    def _fit(self, image: np.ndarray | Image.Image, canvas: Size) -> np.ndarray:
        if isinstance(image, Image.Image):
            picture, shape = Picture.of(image), (self.shape[0], *canvas)
            if self._first_rules or (picture.deep is None and self.ranges == {BYTES: USUAL[BYTES]}):
                return picture.as_bytes(shape)
            bounds = range_of_later(picture.values(), self.ranges, self._given)
            return picture.as_floats(shape, bounds)
        image = _as_chw(image, self._config.layout)
        if len(image) != self.shape[0]:
            raise ValueError(f"it has {len(image)} channels, and the first has {self.shape[0]}")
        if self._first_rules:
            bounds = self.ranges.get(depth_of(image.dtype), USUAL[BYTES])
        else:
            bounds = range_of_later(image, self.ranges, self._given)
        return fit_arrays(image[None], bounds, canvas)[0]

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

    def examples(self, indices: np.ndarray) -> Examples:
        with _seeded_like_torch():
            items = [self._dataset[index] for index in indices.tolist()]
        return self.examples_of(items, indices.tolist())

    def examples_of(self, items: Iterable[Any], indices: Iterable[int]) -> Examples:
        images, labels, rows, framing = [], [], [], self._framing
        for index, item in zip(indices, map(self._parts, items), strict=True):
            try:
                same = framing.fills_canvas and not framing.keeps_scale
                window = framing.window(
                    framing.size if same else framing.canvas(self._own_size(item.image))
                )
                images.append(window.cut(self._fit(item.image, window.canvas)))
                labels.append(self._number(item.label) if self.classes else 0)
                rows.append(read_record(self.conditioning, item.others, window))
            except ValueError as error:
                raise ValueError(f"item {index} of the dataset: {error}") from error
        if any(image.dtype != np.uint8 for image in images):
            images = [scaled(i, USUAL[BYTES]) if i.dtype == np.uint8 else i for i in images]
        numbers = np.array(labels, np.int64) if self.classes else None
        return Examples(np.stack(images), numbers, stacked(self.conditioning, rows))
