"""Models by their name on the Hugging Face Hub."""

import re
from functools import cache
from os import PathLike
from pathlib import Path

from dvdp.common.extras import import_extra

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_name(source: str | PathLike[str]) -> bool:
    """Whether it reads `owner/name`, and is neither on this machine nor like a file's name."""
    path = Path(source)
    return bool(_NAME.fullmatch(str(source))) and not (path.exists() or path.suffix[1:].isalpha())


@cache
def download(name: str, *patterns: str) -> Path:
    """A folder with the repository's files that match. The Hub's client keeps them."""
    try:
        hub = import_extra("huggingface_hub", "diffusers")
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"{name} does not exist here, or on the Hub: {cause}") from error
