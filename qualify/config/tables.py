"""Reads a table of samples, such as a CSV or TSV file, by the names in its header.

Real tables have a title above the header, no header at all, or stray quotes. Read wrongly, they
would give wrong samples in silence. So where a table could be read in two ways, the error asks
for the key of the entry that settles it.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from qualify.config.columns import FILES, KNOWN, TEXTS, WORDS, plain
from qualify.config.sample_file import MOST_LINE_LENGTH, SampleError, SampleFile

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 20  # The header is looked for among so many lines.
_SNIFFED_LETTERS = 2000  # The separator is guessed from so much of a line.
# With a decimal point or comma. A leading zero, as in 007, makes it an id.
_NUMBER = re.compile(r"[-+]?(?!0\d)((\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.I)
# A number, a file's name or prose, none of which names a column.
_NO_NAME = re.compile(r"[-+\d.,e]*\d|.*\.[a-z]\w\w\w?|(\S+ ){3}.*", re.I)
_LONE_WORD = re.compile(r"[A-Za-z_-]*")
Rows = Iterator[tuple[int, dict[str, Any]]]


class Table:
    """One table, whose columns are called `names`.

    `any_header` is for a custom task, whose columns may have any names. Otherwise the header must
    have one of the usual names of an input, or the name that the entry gives.
    """

    def __init__(self, file: SampleFile, any_header: bool) -> None:
        csv.field_size_limit(MOST_LINE_LENGTH)
        self._file = file
        keys = file.keys
        filled = [(number, line) for number, line in enumerate(file.top, 1) if line.strip()]
        if not filled:
            raise SampleError("holds no samples. Add some, or remove the key.")
        if keys.columns:  # The file has no header, so its first row shows the separator.
            self._lines_above_rows = 0
            _, line = filled[0]
        else:
            self._lines_above_rows, line = self._header(filled, any_header)
        self._separator = self._separator_of(line)
        self.names = keys.columns or self._cells(line)
        # In prose a space follows a comma. Between fields it does only if the header has one.
        between_fields = re.escape(self._separator)
        if f"{self._separator} " not in line:
            between_fields += "(?! )"
        self._between_fields = re.compile(between_fields)
        used = KNOWN | {plain(name or "") for name in (keys.text, keys.pair, keys.label)}
        for name in self.names:
            if name and self.names.count(name) > 1 and (any_header or plain(name) in used):
                raise SampleError(f"has two columns named {name!r}. Rename or remove one.")

    def _separator_of(self, line: str) -> str:
        """Return the entry's separator, or else the one that this line has.

        Only one line is looked at, since the texts below have commas and quotes of their own.
        """
        if self._file.keys.separator:
            return self._file.keys.separator
        if not any(separator in line for separator in _SEPARATORS):
            return "\t" if self._file.path.suffix.lower() == ".tsv" else ","
        unquoted = re.sub(r"[\"']", "", line[:_SNIFFED_LETTERS])
        try:
            return csv.Sniffer().sniff(unquoted, _SEPARATORS).delimiter
        except csv.Error:
            raise SampleError("has no clear separator. Name it, as in:", separator=",") from None

    def _cells(self, line: str, separator: str = "") -> list[str]:
        reader = csv.reader([line], delimiter=separator or self._separator_of(line))
        return [cell.strip() for cell in next(reader, [])]

    def _header(self, lines: list[tuple[int, str]], any_header: bool) -> tuple[int, str]:
        """Return the number and the text of the header, among the file's numbered first lines.

        It is the first line that names the input, if what stands above it can only be a title.
        """
        chosen = self._file.keys.text
        wanted = {plain(chosen)} if chosen else {*TEXTS, *WORDS, *FILES}
        # Excel may start a file with a line that names the separator.
        lines = [(number, line) for number, line in lines if not line.startswith("sep=")]
        widths: list[int] = []  # How many cells are filled in each line so far.
        for index, (number, line) in enumerate(lines[:_MOST_TITLE_LINES]):
            cells = self._cells(line)
            names = [plain(cell) for cell in cells]
            width = _count_filled(cells)
            if input_names := wanted.intersection(names):
                if chosen or len(KNOWN.intersection(names)) > 1:
                    return number, line
                # One known word may also be a row's label, such as "question", among other labels.
                name = input_names.pop()
                below = [
                    self._cells(row, self._separator_of(line)) for _, row in lines[index + 1 :]
                ]
                # A title has fewer cells than the header. "text" is seldom a label, so one line
                # above it may be as wide.
                wide_lines = [above for above in widths if above >= width]
                has_only_title_above = len(wide_lines) <= (1 if name == "text" else 0)
                if has_only_title_above and not _may_hold_labels(names.index(name), below):
                    return number, line
            widths.append(width)
        if any_header and not chosen and widths:
            least_width = min(2, max(widths))  # A title has one cell.
            first = next(index for index, width in enumerate(widths) if width >= least_width)
            number, line = lines[first]
            if not any(map(_NO_NAME.fullmatch, self._cells(line))):
                return number, line
        raise SampleError(
            f"has no header that surely names a column {chosen or 'text'!r}. If it has a header, "
            'name the column with `text = "COLUMN"`. If not, name them all in order, as in:',
            columns=["text", "label"],
        )

    def rows(self) -> Rows:
        """Yield the number of each row's first line, and its cells as text, by their columns."""
        names = self.names
        quotes = self._file.keys.quotes
        row_lines: list[str] = []  # The lines of the present row. A quoted cell may span several.

        def noted_lines() -> Iterator[str]:
            for line in islice(self._file.lines(), self._lines_above_rows, None):
                row_lines.append(line)
                yield line

        reader = csv.reader(
            noted_lines(),
            delimiter=self._separator,
            skipinitialspace=True,
            strict=True,
            quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
        )
        number = self._lines_above_rows + 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                self._require_one_row(number, row_lines, cells)
                if any(cells) and cells != names:  # Files that were joined repeat the header.
                    padded = zip(names, cells + [""] * len(names))
                    yield number, {name: cell for name, cell in padded if name}
                number += len(row_lines)
                row_lines.clear()
        except csv.Error:
            raise SampleError(
                f"line {number} opens a quote that is never closed at the end of a field. Mend "
                "it, or if quotes are ordinary characters:",
                quotes=False,
            ) from None

    def _require_one_row(self, number: int, lines: list[str], cells: list[str]) -> None:
        """Raise `SampleError` if the cells that were read from `lines` are not clearly one row."""
        if len(lines) > 1 and self._file.keys.quotes is None and self._could_be_rows(lines, cells):
            raise SampleError(
                f"line {number} opens a quote that runs over what may be other rows. Set "
                "`quotes = false` if quotes are ordinary characters. If it is one text:",
                quotes=True,
            )
        width = len(self.names)
        if any(cells[width:]):
            raise SampleError(
                f"line {number} has {len(cells)} fields, but the header has {width}. "
                f"Quote text that holds {self._separator!r}, or set `separator`."
            )

    def _could_be_rows(self, lines: list[str], cells: list[str]) -> bool:
        """Return whether lines that were read as one row could each be a row of its own.

        Two stray quotes make valid CSV too, and join the rows between them.
        """
        width = len(self.names)
        line_widths = {len(self._between_fields.split(line)) for line in lines if line.strip()}
        each_line_is_whole = width != 1 and line_widths == {width}
        return each_line_is_whole or len(cells) < _count_filled(self.names)

    def typed_rows(self, label_column: str | None) -> Rows:
        """Yield the rows as `rows` does, but with numbers in each column that mostly has them.

        Every cell of such a column must be a number. The labels stay text.
        """
        numeric = [name for name in self._numeric_columns() if name != label_column]
        for number, row in self.rows():
            for name in numeric:
                cell = row[name]
                if not _NUMBER.fullmatch(cell) or "," in cell:
                    raise SampleError(
                        f"line {number} has no plain number in {name!r}, as other rows have. Write "
                        "one, with a decimal point and no commas, or save the file as JSONL."
                    )
                row[name] = int(cell) if cell.lstrip("+-").isdecimal() else float(cell)
            yield number, row

    def _numeric_columns(self) -> list[str]:
        """Return the names of the columns in which most of the filled cells are numbers."""
        numbers: Counter[str] = Counter()
        others: Counter[str] = Counter()
        for _, row in self.rows():
            for name, cell in row.items():
                if _NUMBER.fullmatch(cell):
                    numbers[name] += 1
                elif cell:
                    others[name] += 1
        return [name for name in self.names if numbers[name] > others[name]]


def _count_filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell)


def _may_hold_labels(column: int, rows: list[list[str]]) -> bool:
    """Return whether a column of these rows has only lone words, beside texts in other columns.

    With no rows, nothing shows that it does not.
    """
    if not rows:
        return True
    in_column = [row[column] for row in rows if column < len(row)]
    elsewhere = [cell for row in rows for index, cell in enumerate(row) if index != column]
    has_only_words = all(map(_LONE_WORD.fullmatch, in_column))
    return has_only_words and any(cell[:1].isalpha() for cell in elsewhere)
