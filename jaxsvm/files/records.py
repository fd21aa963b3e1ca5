"""Split the lines of a table into cells."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, Self

from jaxsvm.files.cells import is_word, looks_numeric
from jaxsvm.files.dataset import DataError

SAMPLE_ROWS = 50


class Record(NamedTuple):
    line: int  # from 1, as an editor counts
    cells: list[str]  # stripped, and without empty cells at the end


@dataclass(frozen=True)
class Records:
    """The rows of a table that are not blank. Each pass parses afresh, so cells never pile up."""

    lines: list[str]
    delimiter: str
    start: int = 0  # the number of lines to pass over

    @classmethod
    def detect(cls, lines: list[str]) -> Self:
        """Use the delimiter that splits the first lines into the fewest cells that are words."""
        start = next((i for i, line in enumerate(lines) if line.strip() and line[:2] != "# "), 0)
        sample = list(islice(filter(str.strip, lines[start:]), SAMPLE_ROWS))
        sample = sample[len(sample) // 2 :]  # past any title and header
        words = {}
        for delimiter in "\t;,| ":
            rows = [_split_line(line, delimiter) for line in sample]
            if 2 * sum(len(row) > 1 for row in rows) > len(rows):
                words[delimiter] = sum(is_word(cell.strip()) for row in rows for cell in row)
        if "\t" in words:
            words.pop(" ", None)  # a space between tabs belongs to its cell, as in "1 000"
        return cls(lines, min(words, key=words.__getitem__, default=","), start)

    def __iter__(self) -> Iterator[Record]:
        lines = islice(self.lines, self.start, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        line = self.start + 1
        try:
            for row in reader:
                cells = list(map(str.strip, row))
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield Record(line, cells)
                line = self.start + reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"line {line}: {error}; check the quotation marks") from None

    def sample(self) -> list[Record]:
        return list(islice(self, SAMPLE_ROWS))

    def usual_width(self) -> int:
        counts = Counter(len(record.cells) for record in self.sample())
        return max(counts, key=lambda width: (counts[width], width))

    def starting_at(self, record: Record) -> Self:
        return replace(self, start=record.line - 1)

    def without_first(self) -> Self:
        following = list(islice(self, 1, 2))
        return self.starting_at(following[0]) if following else replace(self, lines=[])

    def without_title(self) -> Self:
        """Pass over leading rows that are too short to be a header and that hold no number."""
        longest_title = max(1, self.usual_width() - 2) if self.usual_width() > 1 else 0
        for record in self.sample():
            filled = list(filter(None, record.cells))
            if len(filled) > longest_title or any(map(looks_numeric, filled)):
                return self.starting_at(record)
        return self


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line.strip(" \n")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line]  # a cell beyond csv's size limit: this delimiter does not split the line
