"""The files that a command writes."""

import os
import tempfile
from pathlib import Path


def check_output(output: str, *inputs: str | None) -> None:
    """Find out before the work, not after it, that its result could not be kept."""
    path = Path(output)
    if path.is_dir():
        raise ValueError(f"{output!r} is a folder; name a file to write")
    present = [given for given in inputs if given and os.path.exists(given)]
    if path.is_file() and any(map(path.samefile, present)):
        raise ValueError(f"{output} is an input, and would be overwritten; name another file")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"{output}: no permission to write there")
    if path.exists() and not path.is_file():  # a pipe or device is written in place
        return
    # A file is replaced by renaming a draft beside it, and a link is followed first.
    check_folder(path.resolve().parent)


def check_folder(folder: Path) -> None:
    """Raise a ValueError unless a file can be made in the folder."""
    if not folder.is_dir():
        raise ValueError(f"the folder {folder} does not exist")
    try:
        tempfile.TemporaryFile(dir=folder).close()  # permission bits do not tell the whole story
    except OSError as error:
        raise ValueError(
            f"cannot write in the folder {folder} ({error.strerror}); choose another for the output"
        ) from None
