"""What reading a data file returns, and what it can be told."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

LabelType = Literal["number", "text"]
ZeroBased = bool | Literal["auto"] | None


class DataError(ValueError):
    """A data file cannot be read as it stands. The message is one line that names the cause."""


class Source(NamedTuple):
    """A column of a training table, other than the label. Each category is a feature."""

    name: str
    kind: Literal["number", "text", "unused"]
    categories: tuple[str, ...] = ()
    fill: float | str | None = None  # what stands in for a missing value


@dataclass(frozen=True)
class Layout:
    """The columns of a training file, which later files are lined up with.

    `dataclasses.asdict` gives JSON values, and `Layout(**values)` takes them back.
    """

    width: int
    feature_names: tuple[str, ...] | None = None
    label_name: str | None = None
    label_position: int | None = None  # among a table's columns, from 0; None if unlabelled
    label_type: LabelType | None = None
    index_base: int | None = None  # the index of a LIBSVM file's first feature
    sources: tuple[Source, ...] | None = None  # None if each column is one feature, with no gaps

    def __post_init__(self) -> None:
        if self.feature_names is not None:
            object.__setattr__(self, "feature_names", tuple(self.feature_names))
        if self.sources is not None:
            sources = (Source(a, b, tuple(c), d) for a, b, c, d in self.sources)
            object.__setattr__(self, "sources", tuple(sources))

    @property
    def fills(self) -> np.ndarray | None:
        """What each feature is where its column has a gap, if gaps are allowed."""
        used = [source for source in self.sources or () if source.kind != "unused"]
        if not used or any(source.fill is None for source in used):
            return None
        by_source = (
            [c == s.fill for c in s.categories] if s.categories else [s.fill] for s in used
        )
        return np.array([value for values in by_source for value in values], float)


class Dataset(NamedTuple):
    """The rows X, their labels y if the file has any, and the layout of its columns."""

    X: np.ndarray | csr_array
    y: np.ndarray | None
    layout: Layout


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `read_data`, which describes them.

    The command line alone sets those from `dense_entries` on.
    """

    label: str | int | None = None
    layout: Layout | None = None
    labelled: bool = True
    label_type: LabelType | None = None
    header: bool | None = None
    decimal: str | None = None
    delimiter: str | None = None
    zero_based: ZeroBased = None
    precomputed: bool = False
    classes: bool = False
    dense_entries: int = 0  # LIBSVM data of up to so many rows × features is read without SciPy
    scores: bool = False  # a file to predict is read in order to compare its labels
    truth: str | int | None = None  # the column of those labels, if it is not the layout's
    label_gaps: frozenset[str] = frozenset([""])  # text labels, in lower case, that mean "missing"
    encodes: bool = False  # a training table may have text columns and row numbers
    use: tuple[str | int, ...] = ()
    drop: tuple[str | int, ...] = ()
    missing: Literal["drop", "fill"] | None = None
    note: Callable[[str], None] = warnings.warn

    def __post_init__(self) -> None:
        if self.label is not None and (self.layout or not self.labelled):
            raise ValueError("label cannot be given together with layout or labelled=False")
        if self.label_type not in (None, "number", "text"):
            raise ValueError(f"label_type must be 'number' or 'text', not {self.label_type!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if (mark := self.delimiter) is not None and (len(mark) != 1 or mark in '"\r\n'):
            raise ValueError(f"delimiter must be one character between cells, not {mark!r}")
        if self.zero_based not in (None, True, False, "auto"):
            raise ValueError(f"zero_based must be True, False or 'auto', not {self.zero_based!r}")
