"""Decide whether a table has a header, and which of its columns are features and label."""

from collections import Counter
from dataclasses import dataclass

from jaxsvm.files.cells import is_word, looks_numeric
from jaxsvm.files.dataset import DataError, ReadOptions
from jaxsvm.files.records import Records


@dataclass(frozen=True)
class Columns:
    count: int
    names: list[str] | None
    features: list[int]
    label: int | None

    def describe(self, column: int) -> str:
        return f"column {column + 1}" + (f" ({self.names[column]!r})" if self.names else "")


def find_columns(records: Records, options: ReadOptions) -> Columns:
    first = next(iter(records))
    names = first.cells if _has_header(records, options) else None
    count = len(names) if names else records.usual_width()
    layout = options.layout
    if names and layout and layout.feature_names:
        return _match_by_name(names, layout.feature_names, layout.label_name)
    if names and not layout:
        _check_names(names, wanted=names)
    label = _label_position(names, count, options)
    features = [column for column in range(count) if column != label]
    if not features:
        raise DataError(
            "found only one column, so there are no features; "
            "separate columns with commas, semicolons, tabs or spaces"
        )
    return Columns(count, names, features, label)


def _label_position(names: list[str] | None, count: int, options: ReadOptions) -> int | None:
    layout, label = options.layout, options.label
    if layout:
        if count == layout.width:
            return None
        if count == layout.width + 1 and layout.label_position is not None:
            return layout.label_position
        raise DataError(f"found {count} columns, but the model has {layout.width} features")
    if not options.labelled:
        return None
    if isinstance(label, str):
        if not names or label not in names:
            found = f"the columns are {_listing(names)}" if names else "there is no header"
            raise DataError(f"no column is named {label!r}; {found}")
        return names.index(label)
    if label is not None and not -count <= label < count:
        raise DataError(f"the label column is out of range: there are {count} columns")
    return count - 1 if label is None else label % count


def _match_by_name(names: list[str], features: tuple[str, ...], label: str | None) -> Columns:
    position = {name: column for column, name in enumerate(names)}
    if absent := [name for name in features if name not in position]:
        raise DataError(f"the model needs {_listing(absent)}, but the header has {_listing(names)}")
    _check_names(names, wanted=[*features, label] if label else list(features))
    label_column = position.get(label) if label else None
    return Columns(len(names), names, [position[name] for name in features], label_column)


def _check_names(names: list[str], wanted: list[str]) -> None:
    if "" in wanted:
        raise DataError(
            f"column {names.index('') + 1} has no name in the header; "
            "name it, or remove it if it is empty or only numbers the rows"
        )
    counts = Counter(names)
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise DataError(f"the header has more than one column named {repeated[0]!r}")


def _has_header(records: Records, options: ReadOptions) -> bool:
    """A doubtful first row counts as data, where a word is an error, or else is refused."""
    if options.header is not None:
        return options.header
    first, *rest = records.sample()
    cells, layout = first.cells, options.layout
    if layout and layout.feature_names and set(layout.feature_names) <= set(cells):
        return True
    if isinstance(options.label, str):
        return True

    label = _guess_label_position(len(cells), options)
    features = [cell for column, cell in enumerate(cells) if column != label]
    if label is None:
        label_is_name = not any(map(looks_numeric, cells))
    else:
        label_is_name = is_word(cells[label]) and not any(
            record.cells[label : label + 1] == [cells[label]] for record in records.without_first()
        )
    mostly_words = sum(map(is_word, features)) > sum(map(looks_numeric, features))
    if label_is_name and (mostly_words or not features):
        return True
    if layout or not rest or not all(map(looks_numeric, features)):
        return False

    # Numbers can be names too: wavelengths, or a data frame's default 0, 1, 2, ...
    if label_is_name and label is not None:
        others = Counter(cell for record in rest for cell in record.cells[label : label + 1])
        doubtful = all(map(looks_numeric, others)) or min(others.values()) >= 5
    else:
        counts_up = len(cells) > 2 and cells == [str(i) for i in range(len(cells))]
        doubtful = counts_up and any("." in cell for cell in rest[0].cells)
    if doubtful:
        raise DataError(
            f"line {first.line} ({_listing(cells)}) could be a header or data; "
            "say which with the header option"
        )
    return False


def _guess_label_position(count: int, options: ReadOptions) -> int | None:
    try:
        return _label_position(None, count, options)
    except DataError:
        return None  # names may yet line the columns up; if not, the error comes again


def _listing(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:8]) + (", ..." if len(names) > 8 else "")
