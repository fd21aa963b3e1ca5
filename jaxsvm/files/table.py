"""Read a delimited table into a dense matrix and labels."""

import re
from array import array
from collections.abc import Callable, Sequence
from itertools import islice
from operator import itemgetter

import numpy as np

from jaxsvm.files.cells import (
    MISSING,
    has_trailing_zero,
    is_word,
    looks_numeric,
    number_problem,
    parse_labels,
    parse_numbers,
    type_of_labels,
)
from jaxsvm.files.columns import Columns, find_columns, guess_label_position
from jaxsvm.files.dataset import DataError, Dataset, Layout, ReadOptions
from jaxsvm.files.header import find_header
from jaxsvm.files.records import Record, Records

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")


def read_table(lines: list[str], options: ReadOptions) -> Dataset:
    """The data in the lines of a table. `read_data` describes the options."""
    rows, columns = _find_rows(Records.of(lines, options), options)
    decimal = options.decimal or _decimal_mark(rows, columns, options)

    values, labels, line_numbers, end = array("d"), [], array("q"), rows.start
    pick = _picker(columns.features)
    for record in rows:
        if options.layout and record.line > end + 1:
            _check_no_empty_row(rows, range(end + 1, record.line), columns)
        end = record.last_line
        cells = _padded(record, columns)
        try:
            values.extend(parse_numbers(pick(cells), decimal))
        except ValueError:
            raise _bad_cell(record, columns, decimal) from None
        line_numbers.append(record.line)
        if columns.label is not None:
            labels.append(cells[columns.label])
    X = np.frombuffer(values).reshape(-1, len(columns.features))
    if not (finite := np.isfinite(X).all(axis=1)).all():
        raise _bad_cell(next(islice(rows, int(finite.argmin()), None)), columns, decimal)

    y = None
    # A file to predict may keep the label's column with no label in it. As text, NA is a class.
    absent = MISSING if options.label_type == "number" else {""}
    is_unlabelled = options.layout and all(label.lower() in absent for label in labels)
    if columns.label is not None and not is_unlabelled:
        column = columns.describe(columns.label)
        y = parse_labels(
            labels, options.label_type, decimal, lambda row: f"line {line_numbers[row]}, {column}"
        )
        if y.dtype.kind == "f" and not (columns.names or options.layout) and options.label is None:
            _check_last_column_is_filled(rows)
        if y.dtype.kind == "f" and options.classes and not options.label_type:
            y = _as_classes(y, labels)
    return Dataset(X, y, options.layout or _layout(columns, y))


def _find_rows(records: Records, options: ReadOptions) -> tuple[Records, Columns]:
    """The rows of data, below any title and header, and their columns."""
    if not records.sample():
        raise DataError("there are no rows of data")
    table = records.without_title()
    label = guess_label_position(len(next(iter(table)).cells), options)
    header = find_header(table, label, options)
    names = header.names if header else None
    try:
        columns = find_columns(names, len(names) if names else table.usual_width(), options)
    except DataError as error:
        if header and not header.is_first_row:
            raise DataError(
                f"{error}; if that is only a comment, turn the header option off"
            ) from None
        raise
    if not header or not header.is_first_row:
        return records, columns  # with no header below it, a "title" may be a damaged row
    if not table.without_first().sample():
        raise DataError("there is a header, but no rows of data")
    return table.without_first(), columns


def _decimal_mark(rows: Records, columns: Columns, options: ReadOptions) -> str:
    sign_of_comma_in_cell = '"' if rows.delimiter == "," else ","
    has_commas = any(sign_of_comma_in_cell in line for line in islice(rows.lines, rows.start, None))
    if has_commas and _is_decimal_mark(",", rows, columns, options):
        return ","
    if rows.delimiter == ";":  # usual where a point separates thousands
        _is_decimal_mark(".", rows, columns, options)
    return "."


def _is_decimal_mark(mark: str, rows: Records, columns: Columns, options: ReadOptions) -> bool:
    """Whether some number has this mark. It is an error if all that do could be thousands."""
    numeric = list(columns.features)
    if columns.label is not None and options.label_type != "text":
        numeric.append(columns.label)
    ambiguous = None
    for record in rows:
        cells = _padded(record, columns)
        for column in numeric:
            if mark in (cell := cells[column]) and looks_numeric(cell):
                if not _THOUSANDS.fullmatch(cell):
                    return True
                ambiguous = ambiguous or f"line {record.line}, {columns.describe(column)}: {cell!r}"
    if ambiguous:
        raise DataError(
            f"{ambiguous} could have a decimal mark or a thousands separator; "
            f"set the decimal option to {mark!r} or remove the separators"
        )
    return False


def _check_no_empty_row(rows: Records, skipped: range, columns: Columns) -> None:
    """Predictions are matched to rows by their order. A bare line is a row only of one column."""
    for line in skipped:
        if columns.count == 1 or rows.lines[line - 1].strip(" \n"):
            raise DataError(
                f"line {line} is an empty row, and to leave it out would shift the predictions "
                "after it; fill it in or remove it"
            )


def _check_last_column_is_filled(rows: Records) -> None:
    """Stray delimiters after classes are harmless; after fractions they may be absent labels."""
    ends = (rows.lines[record.line - 1].rstrip(" \n") for record in rows)
    if all(end.endswith(rows.delimiter) for end in ends):
        raise DataError(
            "the last column, where the labels belong, is empty; "
            "fill it, or choose the label column with the label option"
        )


def _as_classes(y: np.ndarray, labels: list[str]) -> np.ndarray:
    """Text where a number would rename a class, unless text would split one, as 1 and 1.0."""
    distinct = set(labels)
    is_text = any(map(has_trailing_zero, distinct)) and len(distinct) == len(np.unique(y))
    return np.array(labels) if is_text else y


def _picker(columns: list[int]) -> Callable[[list[str]], Sequence[str]]:
    # itemgetter of one index would give a cell, not a sequence.
    return itemgetter(*columns) if len(columns) > 1 else lambda cells: [cells[columns[0]]]


def _padded(record: Record, columns: Columns) -> list[str]:
    lacking = columns.count - len(record.cells)
    if lacking < 0:
        source = "the header has" if columns.names else "other rows have"
        raise DataError(
            f"line {record.line} has {len(record.cells)} columns, but {source} {columns.count}"
        )
    return record.cells + [""] * lacking


def _bad_cell(record: Record, columns: Columns, decimal: str) -> DataError:
    cells = _padded(record, columns)
    if len(record.cells) == 1 < columns.count and is_word(cells[0]):
        hint = ", or set the decimal option to ',' if it names one column" * (columns.count == 2)
        return DataError(
            f"line {record.line} has only the text {cells[0][:40]!r} where {columns.count} "
            f"columns belong; remove it if it is a title or a note{hint}"
        )
    problems = ((column, number_problem(cells[column], decimal)) for column in columns.features)
    column, problem = next((column, problem) for column, problem in problems if problem)
    if is_word(cells[column]) and columns.label is not None:
        problem += f"; only the label, taken from {columns.describe(columns.label)}, may be text"
    return DataError(f"line {record.line}, {columns.describe(column)}: {problem}")


def _layout(columns: Columns, y: np.ndarray | None) -> Layout:
    names, label = columns.names, columns.label
    return Layout(
        width=len(columns.features),
        feature_names=tuple(names[column] for column in columns.features) if names else None,
        label_name=names[label] if names and label is not None else None,
        label_position=label,
        label_type=type_of_labels(y),
    )
