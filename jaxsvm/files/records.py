"""Split the lines of a table into cells."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress, count, islice
from typing import NamedTuple, Self

from jaxsvm.files.cells import looks_numeric
from jaxsvm.files.dataset import DataError, ReadOptions
from jaxsvm.files.delimiter import find_delimiter

SAMPLE_ROWS = 50  # enough to outvote a title, a header and a few damaged rows


class Record(NamedTuple):
    line: int  # from 1, as an editor counts
    last_line: int  # a quoted cell can hold line breaks
    cells: list[str]  # stripped, and without empty cells at the end


@dataclass(frozen=True)
class Records:
    """The rows of a table that are not blank. Each pass parses afresh, so cells never pile up."""

    lines: list[str]
    delimiter: str
    start: int = 0  # the number of lines to pass over
    comments: tuple[str, ...] = ()  # the text of the lines above the table that start with "# "

    @classmethod
    def of(cls, lines: list[str], options: ReadOptions) -> Self:
        is_text = (line.strip() not in ("", "#") and line[:2] != "# " for line in lines)
        start = next(compress(count(), is_text), 0)
        sample = list(islice(filter(str.strip, lines[start:]), SAMPLE_ROWS))
        delimiter = options.delimiter or find_delimiter(sample, options.decimal)
        comments = tuple(line[2:].strip() for line in lines[:start] if line[2:].strip())
        return cls(lines, delimiter, start, comments)

    def __iter__(self) -> Iterator[Record]:
        lines = islice(self.lines, self.start, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        line = self.start + 1
        try:
            for row in reader:
                cells = list(map(str.strip, row))
                while cells and not cells[-1]:
                    cells.pop()
                last_line = self.start + reader.line_num
                if cells:
                    yield Record(line, last_line, cells)
                line = last_line + 1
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
        first = next(iter(self))
        return replace(self, start=first.last_line)

    def without_title(self) -> Self:
        """Pass over leading rows that are too short to be a header and that hold no number."""
        longest_title = max(1, self.usual_width() - 2) if self.usual_width() > 1 else 0
        for record in self.sample():
            filled = list(filter(None, record.cells))
            if len(filled) > longest_title or any(map(looks_numeric, filled)):
                return self.starting_at(record)
        return self
