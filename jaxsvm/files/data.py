"""Read a data file: a delimited table or LIBSVM's format, gzipped or not."""

import dataclasses
import gzip
import os
import unicodedata
import zlib

from jaxsvm.files.dataset import DataError, Dataset, LabelType, Layout, ReadOptions, ZeroBased
from jaxsvm.files.sparse_data import is_libsvm, read_libsvm
from jaxsvm.files.table import read_column, read_table

__all__ = ["DataError", "Dataset", "Layout", "read_data"]


def read_data(
    path: str | os.PathLike[str],
    label: str | int | None = None,
    layout: Layout | None = None,
    *,
    labelled: bool = True,
    label_type: LabelType | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    delimiter: str | None = None,
    zero_based: ZeroBased = None,
    precomputed: bool = False,
    classes: bool = False,
) -> Dataset:
    """Read features and labels, or raise a `DataError` that names the line and the cause.

    Args:
        path: A UTF-8 text file, gzipped if its name ends in `.gz`.
        label: The label column, by name or by index from 0. By default, the last.
        layout: That of the training file. Columns are lined up with it, and labels are optional.
        labelled: False if every column is a feature, as for one-class training.
        label_type: "number" or "text". By default, numbers if all labels are numbers.
        header: Whether a table's first row holds names. By default, judged from that row.
        decimal: A table's decimal mark, "." or ",". By default, judged from its numbers.
        delimiter: The character between a table's cells. By default, judged from its first rows.
        zero_based: Whether a LIBSVM file's indices start at 0. By default they start where the
            layout's do, or else at 0 if the file has that index. "auto" is the same, but never
            refuses: an index 0 that the layout lacks becomes a feature past its last.
        precomputed: True if a LIBSVM file has kernel values, after a `0:serial` that is left out.
        classes: True if the labels are classes, so that a table's `3.10` stays text, not 3.1.

    Returns:
        A `Dataset`: X, y and their `Layout`. X is a NumPy array for a table, and a SciPy CSR array
        for LIBSVM data.
    """
    options = ReadOptions(
        label=label,
        layout=layout,
        labelled=labelled,
        label_type=label_type,
        header=header,
        decimal=decimal,
        delimiter=delimiter,
        zero_based=zero_based,
        precomputed=precomputed,
        classes=classes,
    )
    return read_file(path, options)[0]


def read_file(path: str | os.PathLike[str], options: ReadOptions) -> tuple[Dataset, bool]:
    """What `read_data` returns, and whether the file is a table."""
    label, layout = options.label, options.layout
    options = dataclasses.replace(
        options,
        label=unicodedata.normalize("NFC", label) if isinstance(label, str) else label,
        label_type=options.label_type or (layout.label_type if layout else None),
    )
    try:
        lines = _read_lines(os.fspath(path))
        is_table = options.delimiter is not None or not is_libsvm(lines)
        if not is_table and (options.use or options.drop or options.missing):
            raise DataError("--use, --drop and --missing are for tables, and this is LIBSVM data")
        return (read_table if is_table else read_libsvm)(lines, options), is_table
    except DataError as error:
        raise DataError(f"{os.fspath(path)}: {error}") from None


def read_ids(path: str, options: ReadOptions, column: str | int) -> tuple[str, list[str]]:
    """The name and the cells of one column of a table."""
    lines = _read_lines(path)
    try:
        if options.delimiter is None and is_libsvm(lines):
            raise DataError("--id is for tables, and this is LIBSVM data")
        return read_column(lines, options, column)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def _read_lines(path: str) -> list[str]:
    opener = gzip.open if path.lower().endswith(".gz") else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            # Systems compose accents differently, and a name or label must still equal itself.
            return [unicodedata.normalize("NFC", line) for line in file]
    except UnicodeDecodeError:
        raise DataError("this is not UTF-8 text; save it as CSV in UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"this is not a complete gzip file ({error})") from None
