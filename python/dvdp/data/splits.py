"""Tells the names of a data set's splits, such as train and val, from other names."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

ALL = "all"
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


def unchosen_split(source: object, names: Iterable[str]) -> ValueError:
    return ValueError(
        f"{source} has the splits {', '.join(names)}: choose one, or all, with --split"
    )


def several_splits(names: Collection[str]) -> str | None:
    """If these names divide a data set into splits, the one to train on."""
    kinds = {name: kind for name in names if (kind := split_kind(name))}
    if len(set(kinds.values())) > 1 and 2 * len(kinds) >= len(names):
        return max(kinds, key=lambda name: kinds[name] == "train")
    return None


@dataclass(frozen=True)
class Split:
    """The folders of one split, at the first depth that has any."""

    depth: int
    folders: frozenset[str]

    @classmethod
    def among(cls, paths: Iterable[str], split: str | None) -> "Split | None":
        if split is None:
            return None
        homes = [home.split("/") for home in {path.rpartition("/")[0] for path in paths}]
        for depth in range(max(map(len, homes), default=0)):
            if found := in_split({home[depth] for home in homes if home[depth:]}, split):
                return cls(depth, frozenset(found))
        return None

    def holds(self, path: str) -> bool:
        return not self.folders.isdisjoint(path.split("/")[:-1][self.depth : self.depth + 1])

    def excludes(self, path: str) -> bool:
        """A file above all splits is in none, and is not excluded."""
        return path.count("/") > self.depth and not self.holds(path)
