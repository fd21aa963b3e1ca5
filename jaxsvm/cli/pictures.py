"""Pictures written to files, with no window and no pyplot."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from jaxsvm.extras import require
from jaxsvm.files.atomic import FilePath, replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def new_axes(path: FilePath) -> "Axes":
    """Axes for a picture that can be written to `path`."""
    figure = require("matplotlib.figure", "plot").Figure((6.4, 5), layout="constrained")
    formats = figure.canvas.get_supported_filetypes()
    if _format(path) not in formats:
        raise ValueError(f"{path}: a picture's name must end in one of .{', .'.join(formats)}")
    latex = require("matplotlib", "plot").rcParams["pgf.texsystem"]
    if _format(path) == "pgf" and not shutil.which(latex):
        raise ValueError(
            f"{path}: a .pgf picture needs LaTeX's {latex}; install it, or write a .pdf"
        )
    return figure.subplots()


def write_picture(ax: "Axes", path: FilePath) -> None:
    """Write the figure of `new_axes`, in the format that the path's suffix names."""
    with replacing(path) as file:
        ax.figure.savefig(file, format=_format(path), dpi=130)  # type: ignore[union-attr]


def _format(path: FilePath) -> str:
    return Path(path).suffix[1:].lower()
