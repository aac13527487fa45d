"""The rows of a table of samples, by the names in its header."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from qualify.config.columns import FILES, KNOWN, TEXTS, WORDS, plain
from qualify.config.sample_file import MOST_LINE_LENGTH, SampleError, SampleFile

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 20
_NUMBER = re.compile(r"[-+]?(?!0\d)((\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.I)
_NO_NAME = re.compile(r"[-+\d.,e]*\d|.*\.[a-z]\w\w\w?|(\S+ ){3}.*", re.I)  # Number, path or prose.
Rows = Iterator[tuple[int, dict[str, Any]]]


class Table:
    def __init__(self, file: SampleFile, any_header: bool) -> None:
        """`any_header` is for a custom task, whose columns may have any names."""
        csv.field_size_limit(MOST_LINE_LENGTH)
        self._file, keys = file, file.keys
        filled = [(at, line) for at, line in enumerate(file.top, 1) if line.strip()]
        if not filled:
            raise SampleError("holds no samples. Add some, or remove the key.")
        if keys.columns:
            self._start, line = 0, filled[0][1]
        else:
            self._start, line = self._header(filled, any_header)
        self._separator = self._separator_of(line)
        self.names = keys.columns or self._cells(line)
        # In prose a space follows a comma. Between fields it does only if the header has one.
        spaced = f"{self._separator} " in line
        self._between_fields = re.compile(re.escape(self._separator) + "(?! )" * (not spaced))
        used = KNOWN | {plain(name or "") for name in (keys.text, keys.pair, keys.label)}
        for name in filter(None, self.names):
            if self.names.count(name) > 1 and (any_header or plain(name) in used):
                raise SampleError(f"has two columns named {name!r}. Rename or remove one.")

    def _separator_of(self, line: str) -> str:
        """It is read from one line, since the texts below have commas and quotes of their own."""
        if self._file.keys.separator or not {*line} & {*_SEPARATORS}:
            return self._file.keys.separator or ("," if self._file.path.suffix != ".tsv" else "\t")
        try:
            return csv.Sniffer().sniff(re.sub(r"[\"']", "", line[:2000]), _SEPARATORS).delimiter
        except csv.Error:
            raise SampleError("has no clear separator. Name it, as in:", separator=",") from None

    def _cells(self, line: str, separator: str = "") -> list[str]:
        cells = csv.reader([line], delimiter=separator or self._separator_of(line))
        return [cell.strip() for cell in next(cells, [])]

    def _header(self, lines: list[tuple[int, str]], any_header: bool) -> tuple[int, str]:
        """The first line that names the input, if what stands above it can only be a title."""
        chosen = self._file.keys.text
        widths: list[int] = []
        wanted = {plain(chosen)} if chosen else {*TEXTS, *WORDS, *FILES}
        lines = [(number, line) for number, line in lines if not line.startswith("sep=")]
        for at, (number, line) in enumerate(lines[:_MOST_TITLE_LINES]):
            cells = self._cells(line)
            names, width = [plain(cell) for cell in cells], sum(map(bool, cells))
            if found := wanted.intersection(names):
                if chosen or len(KNOWN.intersection(names)) > 1:
                    return number, line
                # One known word may also be a row's label, such as "question", among other labels.
                place = names.index(name := found.pop())
                below = [self._cells(row, self._separator_of(line)) for _, row in lines[at + 1 :]]
                words = all(re.fullmatch(r"[A-Za-z_-]*", "".join(r[place:][:1])) for r in below)
                texts = any(c[:1].isalpha() for r in below for c in r[:place] + r[place + 1 :])
                titled = sum(above >= width for above in widths) <= (name == "text")
                if titled and not (words and (texts or not below)):
                    return number, line
            widths.append(width)
        if any_header and not chosen and widths:
            number, line = lines[
                next(at for at, n in enumerate(widths) if n >= min(2, max(widths)))
            ]
            if not any(map(_NO_NAME.fullmatch, self._cells(line))):
                return number, line
        raise SampleError(
            f"has no header that surely names a column {chosen or 'text'!r}. If it has a header, "
            'name the column with `text = "COLUMN"`. If not, name them all in order, as in:',
            columns=["text", "label"],
        )

    def rows(self) -> Rows:
        names, quotes, spanned = self.names, self._file.keys.quotes, []

        def lines() -> Iterator[str]:
            for line in islice(self._file.lines(), self._start, None):
                spanned.append(line)
                yield line

        reader = csv.reader(
            lines(),
            delimiter=self._separator,
            skipinitialspace=True,
            strict=True,
            quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
        )
        number = self._start + 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if len(spanned) > 1 and quotes is None and self._could_be_rows(spanned, cells):
                    raise SampleError(
                        f"line {number} opens a quote that runs over what may be other rows. Set "
                        "`quotes = false` if quotes are ordinary characters. If it is one text:",
                        quotes=True,
                    )
                if any(cells[len(names) :]):
                    raise SampleError(
                        f"line {number} has {len(cells)} fields, but the header has {len(names)}. "
                        f"Quote text that holds {self._separator!r}, or set `separator`."
                    )
                if any(cells) and cells != names:
                    padded = zip(names, cells + [""] * len(names))
                    yield number, {name: cell for name, cell in padded if name}
                number += len(spanned)
                spanned.clear()
        except csv.Error:
            raise SampleError(
                f"line {number} opens a quote that is never closed at the end of a field. Mend "
                "it, or if quotes are ordinary characters:",
                quotes=False,
            ) from None

    def _could_be_rows(self, lines: list[str], cells: list[str]) -> bool:
        """Two stray quotes make valid CSV too, and join the rows between them."""
        counts = {len(self._between_fields.split(line)) for line in lines if line.strip()}
        return counts == {len(self.names)} != {1} or len(cells) < sum(map(bool, self.names))

    def typed_rows(self, but: str | None) -> Rows:
        """A column of mostly numbers gives numbers, as it would in JSON, and nothing else."""
        lead: Counter[str] = Counter()
        for _, row in self.rows():
            lead.update(
                {n: 1 if _NUMBER.fullmatch(cell) else -1 for n, cell in row.items() if cell}
            )
        numeric = [name for name in self.names if lead[name] > 0 and name != but]
        for number, row in self.rows():
            for name in numeric:
                if not _NUMBER.fullmatch(cell := row[name]) or "," in cell:
                    raise SampleError(
                        f"line {number} has no plain number in {name!r}, as other rows have. Write "
                        "one, with a decimal point and no commas, or save the file as JSONL."
                    )
                row[name] = int(cell) if cell.lstrip("+-").isdecimal() else float(cell)
            yield number, row
