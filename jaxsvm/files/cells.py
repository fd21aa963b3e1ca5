"""What the text of a cell means: a number, a missing value or a label."""

import math
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxsvm.files.dataset import DataError, LabelType

MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "."])

_NOT_FINITE = MISSING | {"inf", "-inf"}
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?(?<!,)")
_INTEGER = re.compile(r"[+-]?\d+")
_WHOLE = re.compile(r"[+-]?\d+([.,]0*)?")
# A leading zero, or more digits than int64 holds, marks a code that a number would not preserve.
_CODE = re.compile(r"0\d+|[+-]?\d{19,}")
_TRAILING_ZERO = re.compile(r"[+-]?\d*[.,]\d*[1-9]0+")
_SWAP_MARKS = str.maketrans(",.", ".,")


def looks_numeric(cell: str) -> bool:
    """Whether the cell is a number, with either decimal mark."""
    return _NUMBER.fullmatch(cell) is not None


def is_word(cell: str) -> bool:
    return not looks_numeric(cell) and cell.lower() not in MISSING


def has_trailing_zero(cell: str) -> bool:
    """Whether the cell is a fraction such as 3.10, which a float would print as 3.1."""
    return _TRAILING_ZERO.fullmatch(cell) is not None


def listing(cells: list[str]) -> str:
    return ", ".join(repr(cell[:40]) for cell in cells[:8]) + (", ..." if len(cells) > 8 else "")


def parse_numbers(cells: Sequence[str], decimal: str) -> Iterator[float]:
    """`float` of each cell, for the given decimal mark. The other mark is a ValueError."""
    if "_" in "".join(cells):  # float reads 2024_01 as Python source would
        raise ValueError("a number has no underscore")
    return map(float, cells if decimal == "." else (cell.translate(_SWAP_MARKS) for cell in cells))


def number_problem(cell: str, decimal: str) -> str | None:
    """Why the cell is not a finite number, or None if it is one."""
    if cell.lower() in MISSING:
        return f"the value is missing ({cell!r})" if cell else "the value is missing"
    try:
        (value,) = parse_numbers([cell], decimal)
        return None if math.isfinite(value) else f"{cell!r} is not finite"
    except ValueError:
        if looks_numeric(cell):
            return f"{cell!r} is not a number in a file whose decimal mark is {decimal!r}"
        return f"{cell[:40]!r} is not a number"


def parse_labels(
    cells: Sequence[str], label_type: LabelType | None, decimal: str, locate: Callable[[int], str]
) -> np.ndarray:
    """Labels as int64, float64 or text. `locate` describes the place of a cell, given its index."""
    distinct = dict.fromkeys(cells)  # in file order, so that the first fault is the one reported
    chosen_type = label_type or _label_type(list(distinct))
    for cell in distinct:
        if "\n" in cell:
            place = locate(cells.index(cell))
            raise DataError(
                f"{place}: the label runs over several lines; check its quotation marks"
            )
        if (chosen_type == "number" or not cell) and (problem := number_problem(cell, decimal)):
            hint = (
                "; if it is a class, set the label type to text" if cell and not label_type else ""
            )
            raise DataError(f"{locate(cells.index(cell))}: {problem}{hint}")
    if chosen_type == "text":
        return np.array([cell.replace("\N{NO-BREAK SPACE}", " ") for cell in cells])
    if not label_type and (pair := _equal_only_as_numbers(list(distinct), decimal)):
        raise DataError(
            f"{locate(cells.index(pair[1]))}: the labels {pair[0]!r} and {pair[1]!r} are one "
            "number but different text; set the label type to text or to number"
        )
    if all(_INTEGER.fullmatch(cell) and len(cell.lstrip("+-")) < 19 for cell in distinct):
        return np.array(list(map(int, cells)), dtype=np.int64)
    y = np.array(list(parse_numbers(cells, decimal)))
    whole = (y == np.round(y)) & (np.abs(y) <= 2**53)  # 1.0 is the class that 1 is
    return y.astype(np.int64) if whole.all() else y


def type_of_labels(y: np.ndarray | None) -> LabelType | None:
    if y is None:
        return None
    return "text" if y.dtype.kind == "U" else "number"


def _equal_only_as_numbers(cells: list[str], decimal: str) -> tuple[str, str] | None:
    """Two labels, such as the versions 3.1 and 3.10, that reading them as numbers would merge."""
    first: dict[float, str] = {}
    for cell, value in zip(cells, parse_numbers(cells, decimal), strict=True):
        other = first.setdefault(value, cell)
        if other != cell and not (_WHOLE.fullmatch(cell) and _WHOLE.fullmatch(other)):
            return other, cell
    return None


def _label_type(cells: list[str]) -> LabelType:
    # "NA" among words is a class, but among numbers it is a gap that has to be reported.
    values = [cell for cell in cells if cell.lower() not in _NOT_FINITE]
    numeric = values and all(looks_numeric(cell) and not _CODE.fullmatch(cell) for cell in values)
    return "number" if numeric else "text"
