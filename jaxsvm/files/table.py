"""Read a delimited table into a dense matrix and labels."""

import contextlib
import dataclasses
import re
from array import array
from collections.abc import Callable, Sequence
from itertools import compress, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from jaxsvm.files import encoding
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
from jaxsvm.files.columns import Columns, find_columns, guess_label_position, position_of
from jaxsvm.files.dataset import DataError, Dataset, Layout, ReadOptions, Source
from jaxsvm.files.header import find_header
from jaxsvm.files.records import Record, Records

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")


class _Parsed(NamedTuple):
    """The cells of a table's rows, before text is encoded and gaps are filled."""

    numbers: np.ndarray  # the numeric columns side by side, with NaN in gaps
    values: dict[int, np.ndarray]  # the numbers or the text of each source in use, by its index
    labels: list[str]
    lines: np.ndarray  # where each row starts
    decimal: str


def read_table(lines: list[str], options: ReadOptions) -> Dataset:
    """The data in the lines of a table. `read_data` describes the options."""
    rows, columns, sources = _find_sources(Records.of(lines, options), options)
    parsed = _parse(rows, columns, sources, options)
    if options.encodes:
        sources = encoding.learn(sources, parsed.values, columns, options)
    used = [(s, parsed.values[i]) for i, s in enumerate(sources) if s.kind != "unused"]

    unlabelled = _unlabelled(parsed, options)
    has_labels = columns.label is not None and not (options.layout and unlabelled.all())
    kept = np.ones(len(parsed.lines), bool)
    if options.missing or (has_labels and _allows_gaps(sources, options) and options.scores):
        kept = _complete_rows([values for _, values in used], unlabelled, options)
    elif has_labels and _allows_gaps(sources, options) and unlabelled.any():
        options.note(f"{unlabelled.sum():,} of {len(kept):,} rows lack a label, so none is scored")
        has_labels = False

    is_plain = all(source.kind == "number" and source.fill is None for source in sources)
    X = parsed.numbers
    if not is_plain:
        X = np.hstack([encoding.encode(source, values[kept], options) for source, values in used])
    y = _labels(parsed, kept, rows, columns, options) if has_labels else None
    return Dataset(X, y, options.layout or _layout(columns, y, None if is_plain else sources))


def read_column(lines: list[str], options: ReadOptions, column: str | int) -> tuple[str, list[str]]:
    """The name and the cells of one column, for the rows that `read_table` gives."""
    rows, columns, _ = _find_sources(Records.of(lines, options), options)
    place = position_of(column, columns.names, columns.count)
    name = (columns.names and columns.names[place]) or "id"
    return name, [_padded(row, columns)[place] for row in rows]


def _parse(rows: Records, columns: Columns, sources: list[Source], options: ReadOptions) -> _Parsed:
    numeric = [index for index, source in enumerate(sources) if source.kind == "number"]
    textual = [index for index, source in enumerate(sources) if source.kind == "text"]
    numbers = dataclasses.replace(columns, features=[columns.features[i] for i in numeric])
    decimal = options.decimal or _decimal_mark(rows, numbers, options)
    allows_gaps = _allows_gaps(sources, options)
    texts = {columns.features[index]: list[str]() for index in textual}
    labels: list[str] = [] if columns.label is None else texts.setdefault(columns.label, [])

    flat, lines, end, pick = array("d"), array("q"), rows.start, _picker(numbers.features)
    for record in rows:
        if options.layout and record.line > end + 1:
            _check_no_empty_row(rows, range(end + 1, record.line), numbers)
        end = record.last_line
        cells = _padded(record, numbers)
        own = pick(cells)
        own = ["nan" if cell.lower() in MISSING else cell for cell in own] if allows_gaps else own
        try:
            flat.extend(parse_numbers(own, decimal))
        except ValueError:
            raise _bad_cell(record, numbers, decimal, options, allows_gaps) from None
        lines.append(record.line)
        for column, text in texts.items():
            text.append(cells[column])
    X = np.frombuffer(flat).reshape(len(lines), len(numeric))
    if (wrong := (np.isinf(X) if allows_gaps else ~np.isfinite(X)).any(axis=1)).any():
        record = next(islice(rows, int(wrong.argmax()), None))
        raise _bad_cell(record, numbers, decimal, options, allows_gaps)

    values = dict(zip(numeric, X.T, strict=True))
    for index in textual:
        values[index] = np.array(texts[column := columns.features[index]], object)
        if not allows_gaps and (gaps := encoding.gaps(values[index])).any():
            place = f"line {lines[gaps.argmax()]}, {columns.describe(column)}"
            problem = number_problem(values[index][gaps.argmax()], decimal)
            raise DataError(f"{place}: {problem}{_gap_advice(options)}")
    return _Parsed(X, values, labels, np.array(lines), decimal)


def _allows_gaps(sources: list[Source], options: ReadOptions) -> bool:
    return bool(options.missing) or any(source.fill is not None for source in sources)


def _unlabelled(parsed: _Parsed, options: ReadOptions) -> np.ndarray:
    """Whether each row has a gap where its label belongs."""
    distinct = set(parsed.labels)
    is_numeric = options.label_type == "number"
    if options.missing and not options.label_type:
        is_numeric = not any(map(is_word, distinct))
    marks = MISSING if is_numeric else options.label_gaps
    absent = {label for label in distinct if label.lower() in marks}
    if not absent:
        return np.zeros(len(parsed.lines), bool)
    return np.array([label in absent for label in parsed.labels])


def _complete_rows(
    features: list[np.ndarray], unlabelled: np.ndarray, options: ReadOptions
) -> np.ndarray:
    """The rows that have a label and, if gaps are to be dropped, every feature."""
    if unlabelled.all():
        raise DataError("no row has a label; choose another column with --label")
    kept, lacking = ~unlabelled, "value" if options.missing == "drop" else "label"
    for values in features if options.missing == "drop" else ():
        kept &= ~encoding.gaps(values)
    if not kept.any():
        raise DataError("every row has a missing value; give --missing fill, or --drop a column")
    if not kept.all():
        options.note(f"{(~kept).sum():,} of {len(kept):,} rows lack a {lacking}, and are left out")
    return kept


def _labels(
    parsed: _Parsed, kept: np.ndarray, rows: Records, columns: Columns, options: ReadOptions
) -> np.ndarray:
    assert columns.label is not None
    labels, lines = list(compress(parsed.labels, kept)), parsed.lines[kept]
    column = columns.describe(columns.label)
    try:
        y = parse_labels(
            labels, options.label_type, parsed.decimal, lambda row: f"line {lines[row]}, {column}"
        )
    except DataError as error:
        if options.encodes and "the value is missing" in str(error):
            raise DataError(f"{error}; --missing drop leaves out rows without a label") from None
        if options.encodes and options.label is None and all(map(is_word, labels)):
            raise DataError(f"{error}; if that is not the label, choose it with --label") from None
        raise
    if y.dtype.kind == "f" and not (columns.names or options.layout) and options.label is None:
        _check_last_column_is_filled(rows)
    if y.dtype.kind == "f" and options.classes and not options.label_type:
        return _as_classes(y, labels)
    return y


def _gap_advice(options: ReadOptions) -> str:
    if options.encodes:
        return "; give --missing drop or --missing fill"
    return "; a model that was trained with --missing fills such gaps" if options.layout else ""


def _find_sources(records: Records, options: ReadOptions) -> tuple[Records, Columns, list[Source]]:
    """The rows of data, their columns, and a source for each of the columns' `features`."""
    layout = options.layout
    if layout is None or layout.sources is None:
        rows, columns = _find_rows(records, options)
        if options.encodes:
            return rows, columns, encoding.choose_sources(rows, columns, options)
        return rows, columns, [Source("", "number")] * len(columns.features)

    def lined_up(sources: list[Source], label: int | None) -> tuple[Records, Columns, list[Source]]:
        names = tuple(source.name for source in sources) if layout.feature_names else None
        own = Layout(len(sources), names, layout.label_name, label, sources=tuple(sources))
        return *_find_rows(records, dataclasses.replace(options, layout=own)), sources

    # Without a header, a file has all the training file's columns, or else only those in use.
    with contextlib.suppress(DataError):
        found = lined_up(list(layout.sources), layout.label_position)
        if not found[1].names or not layout.feature_names:
            return found
    place = layout.label_position
    before = None if place is None else sum(s.kind != "unused" for s in layout.sources[:place])
    return lined_up([source for source in layout.sources if source.kind != "unused"], before)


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
    return itemgetter(*columns) if len(columns) > 1 else lambda cells: [cells[c] for c in columns]


def _padded(record: Record, columns: Columns) -> list[str]:
    lacking = columns.count - len(record.cells)
    if lacking < 0:
        source = "the header has" if columns.names else "other rows have"
        raise DataError(
            f"line {record.line} has {len(record.cells)} columns, but {source} {columns.count}"
        )
    return record.cells + [""] * lacking


def _bad_cell(
    record: Record, columns: Columns, decimal: str, options: ReadOptions, allows_gaps: bool
) -> DataError:
    cells = _padded(record, columns)
    if len(record.cells) == 1 < columns.count and is_word(cells[0]):
        hint = ", or set the decimal option to ',' if it names one column" * (columns.count == 2)
        return DataError(
            f"line {record.line} has only the text {cells[0][:40]!r} where {columns.count} "
            f"columns belong; remove it if it is a title or a note{hint}"
        )
    suspects = (c for c in columns.features if not (allows_gaps and cells[c].lower() in MISSING))
    problems = ((column, number_problem(cells[column], decimal)) for column in suspects)
    column, problem = next((column, problem) for column, problem in problems if problem)
    if cells[column].lower() in MISSING:
        problem += _gap_advice(options)
    elif (
        is_word(cells[column])
        and columns.label is not None
        and not (options.encodes or (options.layout and options.layout.sources))
    ):
        problem += f"; only the label, taken from {columns.describe(columns.label)}, may be text"
    return DataError(f"line {record.line}, {columns.describe(column)}: {problem}")


def _layout(columns: Columns, y: np.ndarray | None, sources: list[Source] | None) -> Layout:
    names, label = columns.names, columns.label
    features = (
        [names[column] if names else "" for column in columns.features]
        if sources is None
        else encoding.feature_names(sources)
    )
    return Layout(
        width=len(features),
        feature_names=tuple(features) if names else None,
        label_name=names[label] if names and label is not None else None,
        label_position=label,
        label_type=type_of_labels(y),
        sources=None if sources is None else tuple(sources),
    )
