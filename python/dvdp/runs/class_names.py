"""How a user names a class, in a run and in a pipeline alike."""

import re
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

Label = int | str

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def listed(labels: Any) -> list[Any]:
    """One label, or a sequence, array or tensor of them, as a list of plain values."""
    labels = _plain(labels)
    one = isinstance(labels, str) or not hasattr(labels, "__iter__")
    found = [labels] if one else [_plain(label) for label in labels]
    if not found:
        raise ValueError("the list of labels is empty")
    return found


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _value(name: str | None) -> Fraction | None:
    return Fraction(name) if name is not None and _NUMBER.fullmatch(name) else None


class ClassNames:
    """A class is found by its name. A number that is no name is a place in the list of classes.

    Where the names are numbers other than their places, a place could be mistaken for a name, and
    is refused. `names` has None for a class without one.
    """

    def __init__(self, names: Sequence[str | None], owner: str = "run") -> None:
        self._owner = owner
        self._names, self._values = names, [_value(name) for name in names]
        self._takes_places = all(v in (None, place) for place, v in enumerate(self._values))
        self._places: dict[object, list[int]] = defaultdict(list)
        for keys in (names, self._values):  # 7 finds "007" too
            for place, key in enumerate(keys):
                if key is not None:
                    self._places[key].append(place)

    def place_of(self, label: object) -> int:
        """The index that the network is given for this class."""
        text, value = str(label), _value(str(label))
        if isinstance(label, Label):
            places = self._places.get(text) or self._places.get(value, [])
            if len(places) > 1:
                raise ValueError(f"{label!r} is the name of {len(places)} classes, at {places}")
            if places:
                return places[0]
            if self._takes_places and text.isdecimal() and int(text) < len(self._names):
                return int(text)
        names = [name for name in self._names if name is not None]
        known = ", ".join(names[:20]) + (", ..." if names[20:] else "")
        known = known or f"0 to {len(self._names) - 1}"
        raise ValueError(f"unknown class {label!r}; the {self._owner} has {known}")

    def numbers(self) -> list[int]:
        """A number for each class: its name if all are distinct integers, and else its place."""
        whole = [int(v) for v in self._values if v is not None and v % 1 == 0 and abs(v) < 2**63]
        return whole if len(set(whole)) == len(self._names) else list(range(len(self._names)))
