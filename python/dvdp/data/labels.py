"""The one rule for classes: what counts as a label, and how labels are named and numbered."""

import json
import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dvdp.common.progress import say
from dvdp.data.images import Reading
from dvdp.data.splits import split_kind

_WAY_OUT = "--no-conditional (conditional=False) trains without classes"
_MOST_STRAYS = 0.01  # the share of images that may lie beside the class folders


def label_values(labels: np.ndarray, name: str = "labels") -> np.ndarray:
    """One whole number or text for each image, from (N,), (N, 1) or one-hot (N, K) labels."""
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "buif":
        ones = labels == 1
        if (ones.sum(1) == 1).all() and np.count_nonzero(labels) == len(labels):
            return ones.argmax(1)
    if labels.size != len(labels):
        raise ValueError(f"{name} must give each image one class, or be one-hot; {_WAY_OUT}")
    labels = labels.ravel()
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
        return labels.astype(np.int64)
    if labels.dtype.kind not in "buiUS":
        raise ValueError(f"{name} must be whole numbers or text; {_WAY_OUT}")
    return labels


def could_be_labels(values: np.ndarray) -> bool:
    """Whether images share these values, unlike file names, numbering or measurements."""
    try:
        distinct = len(np.unique(label_values(values)))
    except ValueError:
        return False
    return distinct < len(values) and distinct <= max(10, len(values) / 2)


def number_labels(labels: np.ndarray, reading: Reading) -> tuple[tuple[str, ...], np.ndarray]:
    """The distinct labels as class names, in order, and each label's place among them."""
    distinct, places = np.unique(labels, return_inverse=True)
    names = [n.decode() if isinstance(n, bytes) else str(n) for n in distinct.tolist()]
    classes, numbers = _ordered(names, reading)
    return classes, numbers[places]


def _ordered(names: Sequence[str], reading: Reading) -> tuple[tuple[str, ...], np.ndarray]:
    """The classes, and each name's number. Numerals go by value, so that "10" follows "9"."""
    classes = tuple(names)
    if set(names) == set(reading.classes):
        classes = reading.classes
    elif all(name.isdecimal() for name in names):
        classes = tuple(sorted(names, key=int))
    number = {name: index for index, name in enumerate(classes)}
    return classes, np.array([number[name] for name in names], np.int64)


def check_folders(names: Collection[str], root: Path, inside: str = "") -> None:
    """Refuses folders that divide a data set into splits or shards, and not into classes."""
    splits = {name: kind for name in names if (kind := split_kind(name))}
    shown = ", ".join(list(names)[:4]) + ", ..." * (len(names) > 4)
    if len(set(splits.values())) > 1 and 2 * len(splits) >= len(names):
        folder = posixpath.join(inside, max(splits, key=lambda name: splits[name] == "train"))
        fix = f"unpack it and use {folder}" if root.is_file() else f"use {root / folder}"
        raise ValueError(
            f"the folders {shown} in {root} are splits, not classes: {fix}; {_WAY_OUT}"
        )
    numbers = sorted(int(name) for name in names if name.isdecimal())
    if len(numbers) > 2 and numbers == list(range(0, 1000 * len(names), 1000)):
        raise ValueError(f"the folders {shown} in {root} are shards, not classes; {_WAY_OUT}")


def folder_labels(
    files: Iterable[str], root: Path, reading: Reading
) -> tuple[tuple[str, ...], np.ndarray | None]:
    """Classes from the first level of folders that tells images apart.

    A stray image beside those folders, a cover say, has the label -1.
    """
    places: dict[str, int] = {}
    homes = np.fromiter((places.setdefault(f.rpartition("/")[0], len(places)) for f in files), int)
    paths = [tuple(folder.split("/")) if folder else () for folder in places]
    above: tuple[str, ...] = ()
    while True:
        depth = len(above)
        names = [p[depth] if p[:depth] == above and p[depth:] else None for p in paths]
        folders = dict.fromkeys(name for name in names if name is not None)
        if len(folders) != 1:
            break
        above += tuple(folders)
    if not folders:
        return (), None
    if not reading.first_rules:
        check_folders(folders, root, "/".join(above))
    classes, numbers = _ordered(list(folders), reading)
    number = dict(zip(folders, numbers, strict=True))
    labels = np.array([-1 if name is None else number[name] for name in names], np.int64)
    return classes, labels[homes]


def strays_are_few(labels: np.ndarray, first: Path, reading: Reading) -> bool:
    """Whether the classes stand without the images that have none, such as `first`. Says so."""
    strays = int(np.count_nonzero(labels < 0))
    which = f"{first}" + f" and {strays - 1:,} more" * (strays > 1)
    if reading.first_rules or strays > max(1, _MOST_STRAYS * len(labels)):
        say(f"no classes: the subfolders are classes once you move {which} into them")
        return False
    say(f"leaving out {which}, outside the class folders")
    return True


def listed_labels(content: bytes, path: Path) -> Mapping[str, Any] | None:
    """Each file's label in a `dataset.json` as StyleGAN and EDM write it. None for another kind."""
    try:
        listed = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); {_WAY_OUT}") from error
    rows = listed.get("labels", False) if isinstance(listed, dict) else False
    if rows is None:
        return {}
    if isinstance(rows, list) and all(isinstance(r, list) and len(r) == 2 for r in rows):
        return {str(file).replace("\\", "/"): label for file, label in rows}
    return None


def labels_by_file(
    files: Iterable[str], listed: Mapping[str, Any], path: Path, reading: Reading
) -> tuple[tuple[str, ...], np.ndarray | None]:
    if not listed:
        return (), None
    try:
        labels = np.array([listed[file] for file in files])
    except KeyError as error:
        raise ValueError(f"{path} has no label for {error.args[0]}; {_WAY_OUT}") from error
    return number_labels(label_values(labels, f"the labels in {path}"), reading)


def class_columns(dataset: Any) -> dict[str, Sequence[str]]:
    """The class names of each `ClassLabel` column, if this is a Hugging Face dataset."""
    features = getattr(dataset, "features", None)
    columns = features.items() if isinstance(features, Mapping) else ()
    return {key: column.names for key, column in columns if hasattr(column, "names")}
