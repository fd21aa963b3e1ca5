"""The files that a command writes."""

import os
from pathlib import Path


def check_output(output: str, *inputs: str | None) -> None:
    """Find out before the work, not after it, that its result could not be kept."""
    path = Path(output)
    if path.is_dir():
        raise ValueError(f"{output!r} is a folder; name a file to write")
    present = [given for given in inputs if given and os.path.exists(given)]
    if path.is_file() and any(map(path.samefile, present)):
        raise ValueError(f"{output} is an input, and would be overwritten; name another file")
    if not path.parent.is_dir():
        raise ValueError(f"{output}: the folder {path.parent} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{output}: no permission to write there")
