"""Find the names of a table's columns: in its first row, in a comment above it, or nowhere."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from jaxsvm.files.cells import is_word, listing, looks_numeric
from jaxsvm.files.dataset import DataError, ReadOptions
from jaxsvm.files.delimiter import DELIMITERS, split_line
from jaxsvm.files.records import Records

_FAR = 10  # a number this many times its column's range away from it may be a name


class Header(NamedTuple):
    names: list[str]
    is_first_row: bool


def find_header(records: Records, label: int | None, options: ReadOptions) -> Header | None:
    """The header, if there is one. `label` is where the label would be in a table without one."""
    if options.header is False:
        return None
    first = next(iter(records))
    verdict = _first_row_is_header(records, label, options)
    if verdict or (verdict is None and options.header):
        return Header(first.cells, is_first_row=True)
    if names := _names_in_comment(records, options):
        return Header(names, is_first_row=False)
    if options.header or isinstance(options.label, str):
        return Header(first.cells, is_first_row=True)
    if verdict is None:
        raise DataError(
            f"line {first.line} ({listing(first.cells)}) could be a header or data; "
            "say which with the header option"
        )
    return None


def _first_row_is_header(records: Records, label: int | None, options: ReadOptions) -> bool | None:
    """None if it could be either. A row of words and numbers is data, where a word is an error."""
    cells, *below = (record.cells for record in records.sample())
    layout = options.layout
    if layout and layout.feature_names and set(layout.feature_names) <= set(cells):
        in_order = tuple(c for c in cells if c != layout.label_name) == layout.feature_names
        # Names such as 0 and 1 can also turn up in a row of data.
        return in_order or not all(map(looks_numeric, layout.feature_names)) or None
    named = (options.label, options.truth, *options.use, *options.drop)
    if any(name in cells for name in named):
        return True

    features = {column: cell for column, cell in enumerate(cells) if column != label}
    if label is None:
        label_recurs, label_is_name = False, not any(map(looks_numeric, cells))
    else:
        label_recurs = any(
            record.cells[label : label + 1] == [cells[label]] for record in records.without_first()
        )
        label_is_name = is_word(cells[label]) and not label_recurs
    words, numbers = (sum(map(test, features.values())) for test in (is_word, looks_numeric))
    if label_is_name and (words > numbers or not features):
        return not _are_categories(features, below, options)
    if not below or numbers < len(features):
        return False

    # Numbers can be names too: wavelengths, years, or a data frame's default 0, 1, 2, ...
    if _numbers_columns(cells, below, label_recurs):
        return None
    # The label may have a name of its own, which pandas.concat makes 0 by default.
    if label is not None and (label_is_name or cells[label] == "0"):
        beneath = [row[:label] + row[label + 1 :] for row in below]
        if _numbers_columns(list(features.values()), beneath, not label_is_name):
            return None
    if label_recurs:
        return False
    if label is not None:
        others = Counter(cell for row in below for cell in row[label : label + 1] if cell)
        # A file to predict may well have one row of some class.
        is_only_rarity = not layout and min(others.values(), default=0) >= 5
        if is_only_rarity or (label_is_name and others and all(map(looks_numeric, others))):
            return None
    apart = (_stands_apart(cell, column, below) for column, cell in features.items())
    return None if len(set(features.values())) == len(features) > 1 and all(apart) else False


def _are_categories(cells: dict[int, str], below: list[list[str]], options: ReadOptions) -> bool:
    """Whether most of a row's words are values of text columns, here or in the training file."""
    sources = (options.layout and options.layout.sources) or ()
    known = {category.casefold() for source in sources for category in source.categories}
    votes = [
        cell.casefold() in known or any(row[column : column + 1] == [cell] for row in below)
        for column, cell in cells.items()
        if is_word(cell)
    ]
    return bool(options.encodes or known) and 2 * sum(votes) > len(votes)


def _numbers_columns(cells: list[str], below: list[list[str]], label_recurs: bool) -> bool:
    """Whether the cells count up, as 0, 1, 2 or 2019, 2020, 2021 do, too well for chance."""
    if not _counts_up(cells):
        return False
    if cells[:2] != ["0", "1"]:
        return len(cells) > (2 if int(cells[0]) >= 100 else 4)
    if len(cells) > 2:
        return True
    # 0, 1 is also an ordinary row of small whole numbers.
    values = {cell for row in below for cell in row}
    return any(map(_has_decimal_mark, values)) or not (label_recurs or values <= {"0", "1"})


def _counts_up(cells: list[str]) -> bool:
    """Whether the cells are whole numbers that rise in equal steps."""
    if not all(map(str.isdecimal, cells)):
        return False
    steps = {b - a for a, b in pairwise(map(int, cells))}
    return len(steps) == 1 and min(steps) > 0


def _stands_apart(cell: str, column: int, below: list[list[str]]) -> bool:
    """Whether a number is the only whole one in its column, or lies far from the others."""
    others = [row[column] for row in below if len(row) > column and looks_numeric(row[column])]
    if len(others) < 2:
        return False
    if not _has_decimal_mark(cell) and all(map(_has_decimal_mark, others)):
        return True
    value, *values = (float(text.replace(",", ".")) for text in (cell, *others))
    low, high = min(values), max(values)
    return max(low - value, value - high) > _FAR * (high - low or 1)


def _has_decimal_mark(cell: str) -> bool:
    return looks_numeric(cell) and ("." in cell or "," in cell)


def _names_in_comment(records: Records, options: ReadOptions) -> list[str] | None:
    """A leading comment with a name for each column, such as `numpy.savetxt` writes."""
    layout, width = options.layout, records.usual_width()
    expected = (layout.feature_names or ()) if layout else (options.label,)
    known = {name.casefold() for name in expected if isinstance(name, str)}
    # savetxt leaves the header's delimiter to its caller, so it may differ from the rows'.
    marks = records.delimiter.strip(" ") + DELIMITERS
    readings = [(mark, split_line(text, mark)) for text in records.comments[::-1] for mark in marks]
    for mark, names in readings:
        found = known.intersection(map(str.casefold, names))
        # The last columns may be empty in every row.
        if found and (len(names) == width or (found == known and mark != " ")):
            return names
    for mark, names in readings:
        # Prose has spaces too. They are trusted only in a new table that has this delimiter.
        if " " in mark + "".join(names) and (known or mark != records.delimiter):
            continue
        if len(set(names)) == len(names) == width and 2 * sum(map(is_word, names)) > width:
            return names
    return None
