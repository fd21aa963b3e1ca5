"""Which columns of a table are features, and what becomes of text and of gaps."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from itertools import islice

import numpy as np

from jaxsvm.files.cells import MISSING, is_word, listing, looks_numeric
from jaxsvm.files.columns import Columns, position_of
from jaxsvm.files.dataset import DataError, ReadOptions, Source
from jaxsvm.files.records import Records

GAPS_IN_TEXT = MISSING - {"none", "-"}  # those can be categories
_FEW_CATEGORIES = 5  # in a tiny table, so few need not repeat
MOST_CATEGORIES = 60  # enough for the states of a country, or the weeks of a year
_SAMPLE_ROWS = 1000  # whose majority decides whether a column holds text
_FEW_ROWS = 20  # so many values do not count the rows by chance
_DATE = re.compile(
    r"\d{1,4}([-/.])\w{1,9}\1\d{2,4}\b.*|\d{4}-\d\d|\d{1,2}:\d\d.*|.*\d,? .*\b(19|20)\d\d"
)
_AMOUNT = re.compile(r"\W{0,3}\d[\d.,'\s]*\D{0,8}")
_INDEX_NAMES = re.compile(
    r"(?i:(.*[ _.])?id|index|row|rownames|row[ _]?(id|number)|unnamed: 0(\.\d+)?)|.*[a-z]I[dD]"
)


def choose_sources(rows: Records, columns: Columns, options: ReadOptions) -> list[Source]:
    """The kind of each column but the label, in a training file."""
    use, drop = (
        [position_of(c, columns.names, columns.count) for c in own]
        for own in (options.use, options.drop)
    )
    if columns.label in use + drop:
        raise DataError(
            f"{columns.describe(columns.label or 0)} is the label; choose another with --label"
        )
    sample, sources = [record.cells for record in islice(rows, _SAMPLE_ROWS)], []
    for column in columns.features:
        cells = [row[column] for row in sample if len(row) > column]
        name = columns.names[column] if columns.names else f"x{column + 1}"
        is_used = column not in drop and (column in use or not use)
        if is_used and not name:
            is_used = False
            options.note(f"column {column + 1} is left out: with no name, it only numbers the rows")
        is_text = sum(map(is_word, cells)) > sum(map(looks_numeric, cells))
        sources.append(Source(name, "unused" if not is_used else "text" if is_text else "number"))
    if all(source.kind == "unused" for source in sources):
        raise DataError("no column is left to be a feature")
    return sources


def _is_row_number(name: str, values: np.ndarray) -> bool:
    """Whether these are distinct whole numbers that nearly count the rows, or are named an id."""
    if len(values) < 3 or (values % 1 != 0).any() or len(np.unique(values)) < len(values):
        return False
    counts = (
        len(values) >= _FEW_ROWS
        and 0 <= values.min() <= _FEW_ROWS
        and values.max() < 1.5 * len(values)
    )
    return counts or bool(_INDEX_NAMES.fullmatch(name))


def learn(
    sources: list[Source], values: dict[int, np.ndarray], columns: Columns, options: ReadOptions
) -> list[Source]:
    """The sources with their categories and fill values. `values` has those of each used one."""
    learned = list(sources)
    for index, own in values.items():
        source, column = sources[index], columns.features[index]
        drop = f"leave it out with --drop {_as_argument(columns, column)}"
        known = own[~gaps(own)]
        if not len(known):
            raise DataError(f"{columns.describe(column)} has no values; {drop}")
        if source.kind == "number":
            others = sum(other.kind != "unused" for other in learned) - 1
            if others and not options.use and _is_row_number(source.name, own):
                options.note(
                    f"{columns.describe(column)} only numbers the rows, so it is left out; "
                    "--use can name it as a feature"
                )
                learned[index] = source._replace(kind="unused")
            elif options.missing:
                learned[index] = source._replace(fill=float(np.median(known)))
            continue
        counts, place = _categories(known.tolist()), columns.describe(column)
        examples = f"such as {listing(list(counts)[:2])}"
        if sum(bool(_DATE.fullmatch(cell)) for cell in counts) > len(counts) / 2:
            raise DataError(f"{place} holds dates, {examples}; make them numbers, or {drop}")
        if len(counts) > min(MOST_CATEGORIES, max(len(known) / 2, _FEW_CATEGORIES)):
            if sum(bool(_AMOUNT.fullmatch(cell)) for cell in counts) > len(counts) / 2:
                raise DataError(
                    f"{place} holds numbers with units or thousands separators, {examples}; "
                    f"make them plain numbers, or {drop}"
                )
            raise DataError(
                f"{place} is free text, with {len(counts):,} different values {examples}; "
                f"{drop}, or choose it with --label if it holds the classes"
            )
        fill = counts.most_common(1)[0][0] if options.missing else None
        learned[index] = source._replace(categories=tuple(sorted(counts)), fill=fill)
    return learned


def _as_argument(columns: Columns, column: int) -> str:
    """A column as it can be typed in a list of columns: by name, or else by number."""
    name = columns.names[column] if columns.names else ""
    is_plain = re.fullmatch(r'(?!-|\d+$)[^,"]+', name) and name.isprintable()
    return shlex.quote(name) if is_plain else str(column + 1)


def _categories(cells: list[str]) -> Counter[str]:
    """Spellings that differ only in letter case are one category, under the commonest."""
    spellings: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for cell, count in Counter(cells).most_common():
        counts[spellings.setdefault(cell.casefold(), cell)] += count
    return counts


def gaps(values: np.ndarray) -> np.ndarray:
    """Whether each of a column's numbers or cells of text is missing."""
    if values.dtype.kind == "f":
        return np.isnan(values)
    return np.array([cell.lower() in GAPS_IN_TEXT for cell in values], bool)


def encode(source: Source, values: np.ndarray, options: ReadOptions) -> np.ndarray:
    """A source's features: its numbers, or a column of 0 and 1 for each category."""
    if (missing := gaps(values)).any():
        values = np.where(missing, np.array(source.fill, values.dtype), values)
        options.note(f"{missing.sum():,} missing in {source.name!r}, filled with {source.fill!r}")
    if source.kind == "number":
        return values[:, None]
    places = {category.casefold(): place for place, category in enumerate(source.categories)}
    index = np.array([places.get(cell.casefold(), -1) for cell in values])
    if unseen := list(dict.fromkeys(values[index < 0])):
        options.note(
            f"{source.name!r} has {listing(unseen)}, which training did not see; "
            f"such rows ({(index < 0).sum():,}) count as none of {listing(list(source.categories))}"
        )
    return 1.0 * (index[:, None] == np.arange(len(places)))


def feature_names(sources: Sequence[Source]) -> tuple[str, ...]:
    """The name of each numeric column in use, and `name=category` for each category."""
    used = (source for source in sources if source.kind != "unused")
    return tuple(name for s in used for name in [f"{s.name}={c}" for c in s.categories] or [s.name])
