"""Find the character that separates the cells of a table.

`csv.Sniffer` counts characters and prefers commas, so it splits `1,5;2,5` in three, and it gives up
on aligned columns. Features are numbers, which tells the readings of a line apart.
"""

import csv
import statistics
from collections.abc import Callable

from jaxsvm.files.cells import is_word, looks_numeric
from jaxsvm.files.dataset import DataError

DELIMITERS = "\t;|, "


def find_delimiter(sample: list[str], decimal: str | None) -> str:
    """The delimiter of a table's first lines that are not blank, unless several fit as well."""
    candidates = _candidates(sample)
    if decimal == "," and candidates == [","]:
        is_one_column = all("," not in line or looks_numeric(line.strip()) for line in sample)
        return "\t" if is_one_column else ","
    candidates = [mark for mark in candidates if mark != decimal]
    if len(candidates) > 1:
        raise DataError(
            f"a line such as {sample[-1].strip()[:40]!r} could be split at "
            f"{' or at '.join(map(repr, candidates))}; say which with the delimiter option"
        )
    return candidates[0]


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        row = next(csv.reader([line.strip(" \n")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line]  # a cell beyond csv's size limit: this delimiter does not split the line
    return list(map(str.strip, row))


def _candidates(sample: list[str]) -> list[str]:
    """The delimiters that are left when each test has removed those that fail it, unless all do."""
    tables = {mark: [split_line(line, mark) for line in sample] for mark in DELIMITERS}
    middle = len(sample) // 2  # rows from here on are past any title and header

    def usually(mark: str, holds: Callable[[list[str]], bool]) -> bool:
        rows = [row for row in tables[mark] if any(row)]
        rows = rows[len(rows) // 2 :]
        return 2 * sum(map(holds, rows)) > len(rows)

    def yields_numbers(mark: str) -> bool:
        return usually(mark, lambda row: any(map(looks_numeric, row)))

    def leaves_no_other(mark: str) -> bool:
        others = set(candidates) - {mark, " "}  # spaces are ordinary in text
        return usually(mark, lambda row: others.isdisjoint("".join(filter(is_word, row))))

    def splits_a_header(mark: str) -> bool:
        width = statistics.mode(map(len, tables[mark][middle:]))
        return any(len(row) == width and all(map(is_word, row)) for row in tables[mark][:middle])

    def leaves_one_word(mark: str) -> bool:
        return usually(mark, lambda row: sum(map(is_word, row)) <= 1)

    candidates = [mark for mark in DELIMITERS if usually(mark, lambda row: len(row) > 1)]
    if "\t" in candidates and " " in candidates:
        candidates.remove(" ")  # a space between tabs belongs to its cell, as in "1 000"
    if not any(map(yields_numbers, candidates)):
        return candidates[:1] or [","]  # one column, or no numbers, which the reader will report
    for test in (yields_numbers, splits_a_header, leaves_no_other, leaves_one_word):
        candidates = list(filter(test, candidates)) or candidates
    return candidates
