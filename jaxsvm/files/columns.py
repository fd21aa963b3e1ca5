"""Decide which columns of a table are its features and its label."""

from collections import Counter
from dataclasses import dataclass

from jaxsvm.files.cells import listing
from jaxsvm.files.dataset import DataError, ReadOptions


@dataclass(frozen=True)
class Columns:
    count: int
    names: list[str] | None
    features: list[int]
    label: int | None

    def describe(self, column: int) -> str:
        return f"column {column + 1}" + (f" ({self.names[column]!r})" if self.names else "")


def find_columns(names: list[str] | None, count: int, options: ReadOptions) -> Columns:
    """The features and the label among `count` columns, whose header has these names."""
    layout = options.layout
    truth = None if options.truth is None else position_of(options.truth, names, count)
    if names and layout and layout.feature_names:
        label_name = layout.label_name if truth is None else names[truth]
        return _match_by_name(names, layout.feature_names, label_name)
    if names and layout:  # lined up by position, where only an unnamed index would mislead
        _check_names(names, wanted=names[:1])
    elif names:  # pandas and R leave the index unnamed, and encoding leaves it out
        _check_names(names, wanted=names[1:] if options.encodes and not names[0] else names)
    label = _label_position(names, count, options) if truth is None else truth
    if layout and truth is not None and count != layout.width + 1:
        raise DataError(f"found {count} columns, but the model has {layout.width} features")
    features = [column for column in range(count) if column != label]
    if not features:
        raise DataError(
            "found only one column, so there are no features; "
            "separate columns with commas, semicolons, tabs or spaces, or set the delimiter option"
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
    return count - 1 if label is None else position_of(label, names, count)


def position_of(column: str | int, names: list[str] | None, count: int) -> int:
    """The place of a column, from its index or its name. Letter case counts only if it must."""
    if not isinstance(column, str):
        if not -count <= column < count:
            raise DataError(f"the column is out of range: there are {count} columns")
        return column % count
    alike = [name for name in names or () if name.casefold() == column.casefold()]
    if not names or (column not in names and len(alike) != 1):
        found = f"the columns are {listing(names)}" if names else "there is no header"
        raise DataError(f"no column is named {column!r}; {found}")
    return names.index(column if column in names else alike[0])


def _match_by_name(names: list[str], features: tuple[str, ...], label: str | None) -> Columns:
    # Letter case counts only where it tells two names apart.
    wanted = [*features, label] if label else list(features)
    folded = Counter(name.casefold() for name in wanted)
    spelling = {n.casefold(): n for n in wanted if n not in names and folded[n.casefold()] == 1}
    names = [spelling.get(name.casefold(), name) for name in names]
    position = {name: column for column, name in enumerate(names)}
    if absent := [name for name in features if name not in position]:
        raise DataError(f"the model needs {listing(absent)}, but the header has {listing(names)}")
    _check_names(names, wanted)
    label_column = position.get(label) if label else None
    return Columns(len(names), names, [position[name] for name in features], label_column)


def _check_names(names: list[str], wanted: list[str]) -> None:
    if "" in wanted:
        place = len(names) - 1 - names[::-1].index("") if len(wanted) > 1 else 0
        raise DataError(
            f"column {place + 1} has no name in the header; "
            "name it, or remove it if it is empty or only numbers the rows"
        )
    counts = Counter(names)
    if repeated := [name for name in wanted if counts[name] > 1]:
        raise DataError(f"the header has more than one column named {repeated[0]!r}")


def guess_label_position(count: int, options: ReadOptions) -> int | None:
    """Where the label would be among `count` columns that have no header."""
    try:
        if options.truth is not None:
            return position_of(options.truth, None, count)
        return _label_position(None, count, options)
    except DataError:
        return None  # names may yet line the columns up; if not, the error comes again
