"""The one rule for classes: what counts as a label, and how labels are named and numbered."""

import json
import math
import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dvdp.common.progress import say
from dvdp.data.images import Reading
from dvdp.data.splits import several_splits

_WAY_OUT = "--no-conditional (conditional=False) trains without classes"
LABEL_COLUMNS = ("label", "labels", "cls", "class")
_MOST_STRAYS = 0.01  # the share of images that may lie beside the class folders


class LabelError(ValueError):
    """Values that are not one class for each image."""


def label_values(labels: np.ndarray, name: str = "labels") -> np.ndarray:
    """One whole number or text for each image, from (N,), (N, 1) or one-hot (N, K) labels."""
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "buif":
        ones = labels == 1
        if (ones.sum(1) == 1).all() and np.count_nonzero(labels) == len(labels):
            return ones.argmax(1)
    if labels.size != len(labels):
        raise LabelError(f"{name} must give each image one class, or be one-hot; {_WAY_OUT}")
    labels = labels.ravel()
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
        return labels.astype(np.int64)
    if labels.dtype.kind not in "buiUS":
        raise LabelError(f"{name} must be whole numbers or text; {_WAY_OUT}")
    return labels


def label_name(value: Any, column: str) -> str | None:
    """The class in a table's cell, or None if that is empty. Spreadsheets write 3 as 3.0."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value.strip())
        if not re.fullmatch(r"-?\d+(\.\d+|,0)|\[.*\]", text):
            return text or None
        try:
            value = json.loads(text if text[0] == "[" else text.replace(",", "."))
        except ValueError:
            return text
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, int):
        return str(value)
    try:
        row = np.asarray(value).reshape(1, -1)
    except ValueError:
        row = np.array([[None]])
    return str(label_values(row, column).item())


def report_lookalikes(names: Iterable[str], source: str) -> None:
    """`Cat` beside `cat` is a slip more often than not. But `A` and `a` may be two classes."""
    seen: dict[str, str] = {}
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if seen.setdefault(plain, name) != name:
            return say(f"{source} has both {seen[plain]!r} and {name!r}, which are two classes")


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
    classes, numbers = ordered_classes(names, reading)
    return classes, numbers[places]


def ordered_classes(names: Sequence[str], reading: Reading) -> tuple[tuple[str, ...], np.ndarray]:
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
    shown = ", ".join(list(names)[:4]) + ", ..." * (len(names) > 4)
    if split := several_splits(names):
        raise ValueError(
            f"the folders {shown} in {root} are splits, not classes: "
            f"--split {split} trains on {root / posixpath.join(inside, split)}; {_WAY_OUT}"
        )
    numbers = sorted(int(name) for name in names if name.isdecimal())
    if len(numbers) > 2 and numbers == list(range(0, 1000 * len(names), 1000)):
        raise ValueError(f"the folders {shown} in {root} are shards, not classes; {_WAY_OUT}")


def top_folders(files: Iterable[str]) -> tuple[str, list[str], np.ndarray]:
    """The first level of folders that tells images apart.

    Returns what lies above it, its folders, and each image's place among them, or -1.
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
    number = {folder: place for place, folder in enumerate(folders)}
    labels = np.array([-1 if name is None else number[name] for name in names], np.int64)
    return "/".join(above), list(folders), labels[homes]


def folder_labels(
    files: Iterable[str], root: Path, reading: Reading
) -> tuple[tuple[str, ...], np.ndarray | None]:
    """A stray image beside the class folders, a cover say, has the label -1."""
    above, folders, places = top_folders(files)
    if not folders:
        return (), None
    if not reading.first_rules:
        check_folders(folders, root, above)
    classes, numbers = ordered_classes(folders, reading)
    return classes, np.append(numbers, -1)[places]


def strays_are_few(labels: np.ndarray, first: str, column: str | None, reading: Reading) -> bool:
    """Whether the classes stand without the images that have none, such as `first`. Says so.

    The labels are those of `column`, or else of folders.
    """
    strays = int(np.count_nonzero(labels < 0))
    which = first + f" and {strays - 1:,} more" * (strays > 1)
    if not (reading.first_rules or strays > max(1, _MOST_STRAYS * len(labels))):
        say(
            f"leaving out {which}, {f'with no {column}' if column else 'outside the class folders'}"
        )
        return True
    if column:
        raise ValueError(f"there is no {column} for {which}; {_WAY_OUT}")
    say(f"no classes: the subfolders are classes once you move {which} into them")
    return False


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
