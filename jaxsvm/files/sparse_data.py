"""Read data in LIBSVM's format, `label index:value index:value ...`."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np

from jaxsvm.files.cells import parse_labels, type_of_labels
from jaxsvm.files.dataset import DataError, Dataset, Layout, ReadOptions
from jaxsvm.files.records import SAMPLE_ROWS

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_FEATURE_INDEX = 100_000_000  # a number for each feature then takes 800 MB

_LABELS = r"(?:\d+,\s+)*\S*[^\s,;|]\s+"
_STARTS_WITH_PAIR = re.compile(rf"({_LABELS})?(qid|-?\d+):[^\s,;:]*(\s|$)")
_SERIAL = re.compile(r"(?:^|\s)0:\S+")


def is_libsvm(lines: list[str]) -> bool:
    """Whether most of a file's first rows have `index:value` pairs."""
    # A row of zeros is a bare label, which says nothing about the format.
    telling = (text for _, text in _rows(lines) if re.search(r"[\s:,;|]", text))
    votes = [_has_pairs(text) for text in islice(telling, SAMPLE_ROWS)]
    return any(votes) and 2 * sum(votes) >= len(votes)


def _has_pairs(text: str) -> bool:
    # A table can start with a time of day, but its other cells have no colon.
    return bool(_STARTS_WITH_PAIR.match(text)) and 2 * text.count(":") >= len(text.split()) - 1


def read_libsvm(lines: list[str], options: ReadOptions) -> Dataset:
    """The data in the lines of a LIBSVM file. X is sparse, unless `options` allow a dense one."""
    if options.label is not None or options.truth is not None:
        raise DataError("a LIBSVM file has its label first, so no label column can be chosen")
    line_numbers, labels, bodies = [], [], []
    for line, text in _rows(lines):
        first = text.split(None, 1)[0]
        label = "" if ":" in first else first
        if "," in label:
            raise DataError(
                f"line {line}: the label {label[:40]!r} has a comma, as in a multi-label file; "
                "give each row one label, and write a fraction with a point"
            )
        if "qid:" in text:
            raise DataError(f"line {line}: qid is for ranking, which is not supported; remove it")
        line_numbers.append(line)
        labels.append(label)
        bodies.append(text[len(label) :])
    layout = options.layout
    if layout and not any(labels):
        _check_no_blank_line(lines, line_numbers)
    if options.precomputed:  # in a file to predict, the serial number may be anything
        bodies = [_SERIAL.sub("", body) for body in bodies]

    indices, values = _all_pairs(bodies, line_numbers).T
    row_of_pair = np.repeat(np.arange(len(bodies)), [body.count(":") for body in bodies])

    def refuse(wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            pair = wrong.argmax()
            line = line_numbers[row_of_pair[pair]]
            raise DataError(f"line {line}, index {indices[pair]:.15g}: {problem}")

    refuse(
        indices > MAX_FEATURE_INDEX, f"the limit is {MAX_FEATURE_INDEX:,}; renumber the features"
    )
    refuse((indices < 0) | (indices != np.floor(indices)), "an index must be a whole number from 0")
    base = _index_base(indices, options)
    if options.zero_based != "auto":
        cure = "; if it is a new feature, pass zero_based='auto'" * (options.zero_based is None)
        refuse(indices < base, f"the features are numbered from 1{cure}")
    refuse(~np.isfinite(values), "the value is missing or not finite")

    columns = indices.astype(np.int32) - base
    width = max(int(columns.max(initial=0)) + 1, layout.width if layout else 0)
    if (columns < 0).any():  # index 0 is a feature that the training file lacked, so it goes last
        columns[columns < 0], width = width, width + 1
    X, distinct = _matrix(values, row_of_pair, columns, (len(bodies), width), options.dense_entries)
    if distinct < len(values):
        repeated = np.ones(len(values), dtype=bool)
        repeated[np.unique(row_of_pair * width + columns, return_index=True)[1]] = False
        refuse(repeated, "the index appears twice")

    y = None
    labels_wanted = options.labelled
    if layout:
        labels_wanted = any(labels) and (options.scores or layout.label_position is not None)
    if labels_wanted:
        y = parse_labels(
            labels, options.label_type, ".", lambda row: f"line {line_numbers[row]}, label"
        )
    position = None if y is None else width  # a table to predict would have its label last
    own_layout = Layout(
        width, label_position=position, label_type=type_of_labels(y), index_base=base
    )
    return Dataset(X, y, layout or own_layout)


def _matrix(
    values: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    shape: tuple[int, int],
    dense_entries: int,
) -> "tuple[np.ndarray | csr_array, int]":
    """The matrix with these entries, and the number of distinct places that they fill."""
    if 0 < shape[0] * shape[1] <= dense_entries:
        dense, filled = np.zeros(shape), np.zeros(shape, bool)
        dense[rows, columns] += values  # as in SciPy, where -0 becomes 0
        filled[rows, columns] = True
        return dense, int(filled.sum())
    from scipy.sparse import csr_array  # slow to import

    sparse = csr_array((values, (rows.astype(np.int32), columns)), shape=shape)
    return sparse, sparse.nnz


def _index_base(indices: np.ndarray, options: ReadOptions) -> int:
    """The index of the first column."""
    layout, highest = options.layout, indices.max(initial=0)
    if options.precomputed:
        if layout and highest != layout.width:
            raise DataError(
                f"the last index is {highest:.0f}, but a row of a precomputed kernel needs a value "
                f"for each of the model's {layout.width} training rows, from index 1, zeros too"
            )
        return 1
    given = None if options.zero_based in (None, "auto") else int(not options.zero_based)
    if layout and layout.index_base is not None:
        if given not in (None, layout.index_base):
            raise DataError(
                f"the model's features are numbered from {layout.index_base}, not {given}; leave "
                "out the zero-based option to match them by index, or renumber the file"
            )
        return layout.index_base
    if given is not None:
        return given
    if (indices == 0).any():
        return 0
    if layout and options.zero_based is None and 0 < highest < layout.width:
        raise DataError(
            f"the file has neither index 0 nor index {layout.width}, so the model's first feature "
            "could be 0 or 1; say which with the zero-based option"
        )
    return 1


def _check_no_blank_line(lines: list[str], line_numbers: list[int]) -> None:
    """Without a label, a row of zeros is a blank line."""
    for line, text in enumerate(lines[: line_numbers[-1]], start=1):
        if not text.strip():
            raise DataError(
                f"line {line} is blank, and could be a row of zeros; write it as 1:0 or remove it"
            )


def _rows(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Line numbers and text, without comments and blank lines."""
    for line, text in enumerate(lines, start=1):
        # A # inside a word, as in the label C#, starts no comment.
        text = (re.split(r"(?:^|\s)#", text)[0] if "#" in text else text).strip()
        if text:
            yield line, text


def _all_pairs(bodies: list[str], line_numbers: list[int]) -> np.ndarray:
    try:
        return _parse_pairs(chain.from_iterable(map(str.split, bodies)))
    except ValueError:
        line, body = next(row for row in zip(line_numbers, bodies, strict=True) if _bad(row[1]))
        pair = next(filter(_bad, body.split()))
        raise DataError(f"line {line}: {pair[:40]!r} is not index:value with two numbers") from None


def _parse_pairs(pairs: Iterable[str]) -> np.ndarray:
    # The leading pair holds loadtxt to two columns, and spares it an empty input.
    return np.loadtxt(chain(["0:0"], pairs), delimiter=":", comments=None, ndmin=2)[1:]


def _bad(text: str) -> bool:
    try:
        _parse_pairs(text.split())
    except ValueError:
        return True
    return False
