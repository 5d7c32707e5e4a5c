"""Tells the names of a data set's splits, such as train and val, from other names."""

import re
from collections.abc import Collection

_SPLIT = re.compile(
    r"(?:.*[\W_])?(train|val|test|dev|eval)(?:ing|id|idation)?(?:[\W_\d].*|set|[ab])?", re.I
)


def split_kind(name: str) -> str | None:
    """The usual name of the split that `name` seems to be: val for `validation-00001.tar`."""
    return match[1].lower() if (match := _SPLIT.fullmatch(name)) else None


def in_split(names: Collection[str], split: str) -> set[str]:
    """The names that are `split`, or else those with it as a word, or else its other spellings."""
    word = re.compile(rf"(?:.*[\W_])?{re.escape(split)}(?:[\W_\d].*)?", re.I)
    kind = split_kind(split) if split.isalpha() else None
    return (
        {name for name in names if name.casefold() == split.casefold()}
        or set(filter(word.fullmatch, names))
        or {name for name in names if kind and split_kind(name) == kind}
    )


def no_such_split(split: str, source: object, names: Collection[str] = ()) -> ValueError:
    shown = ", ".join(list(names)[:8]) + ", ..." * (len(names) > 8)
    return ValueError(f"{source} has no split {split!r}" + f", only {shown}" * bool(names))
