"""Models by their name on the Hugging Face Hub."""

import re
from functools import cache
from os import PathLike
from pathlib import Path

from dvdp.common.extras import import_extra
from dvdp.common.files import DESCRIPTION_NAME

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_name(source: str | PathLike[str]) -> bool:
    """Whether it reads `owner/name`, and is not a path on this machine, or a mistyped one."""
    path = Path(source)
    if not _NAME.fullmatch(str(source)) or path.exists() or path.suffix[1:].isalpha():
        return False
    return not any(path.parent.glob(f"*/{DESCRIPTION_NAME}"))


@cache
def download(name: str, *patterns: str) -> Path:
    """A folder with the repository's files that match. The Hub's client keeps them."""
    try:
        hub = import_extra("huggingface_hub", "diffusers")
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"{name} does not exist here, or on the Hub: {cause}") from error
