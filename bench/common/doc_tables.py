"""Writing measured tables into the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def hardware_of(machine: dict[str, Any]) -> str:
    return machine["gpu"] or f"{machine['threads']} cores of {machine['cpu']}"


def setup_of(machine: dict[str, Any], *packages: str) -> str:
    """The hardware, and the versions that a result file records of ours, torch and `packages`."""
    names = [name for name in ("dvdp-kernels", "torch", *packages) if machine[name]]
    return ", ".join([hardware_of(machine), *(f"{name} {machine[name]}" for name in names)])


def fill(page: Path, marker: str, title: str, body: str) -> None:
    """Replaces what lies between the page's two markers, or adds a section with this title."""
    start, end, text = f"<!-- {marker} -->", f"<!-- /{marker} -->", page.read_text()
    if start not in text:
        text += f"\n## {title}\n\n{start}{end}\n"
    page.write_text(
        re.sub(f"{start}.*{end}", lambda _: f"{start}\n{body}\n{end}", text, flags=re.S)
    )
