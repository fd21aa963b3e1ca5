"""Pictures written to files, with no window and no pyplot."""

from pathlib import Path
from typing import Any

from jaxsvm.extras import require
from jaxsvm.files.atomic import FilePath, replacing


def new_axes(path: FilePath) -> Any:
    """Axes for a picture that can be written to `path`."""
    figure = require("matplotlib.figure", "plot").Figure((6.4, 5), layout="constrained")
    formats = figure.canvas.get_supported_filetypes()
    if _format(path) not in formats:
        raise ValueError(f"{path}: a picture's name must end in one of .{', .'.join(formats)}")
    return figure.subplots()


def write_picture(ax: Any, path: FilePath) -> None:
    with replacing(path) as file:
        ax.figure.savefig(file, format=_format(path), dpi=130)


def _format(path: FilePath) -> str:
    return Path(path).suffix[1:].lower()
