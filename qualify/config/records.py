"""Reads a file of samples in any format as records, each with the number of its line or item.

A record is what the format has for one sample: a line of text, a list, or a dict of fields.
`form`, wherever it is taken here, is the task's `sample_form`: "text", "file" or "record".
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from qualify.config.annotations import squad
from qualify.config.columns import KNOWN, Columns, plain
from qualify.config.conll import conll
from qualify.config.sample_file import LFS_POINTER, SampleError, SampleFile
from qualify.config.tables import Table
from qualify.errors import brief
from qualify.portable.files import is_lfs_pointer

Records = Iterator[tuple[int, Any]]
MOST_BYTES = 4 << 30
FORMATS = {
    ".csv": "table",
    ".tsv": "table",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jl": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".json": "json",
    ".conll": "conll",
    ".iob": "conll",
    ".bio": "conll",
}
_TEXT_SUFFIXES = (".txt", ".text", ".lst", ".list", "")
_PARQUET_BATCH_ROWS = 1024
# How a first line of JSON, XML, HTML or YAML starts.
_MARKUP = re.compile(r'[\[{]$|\[?\{\s*["\'\\]|\[+["\d].*\],?$|<\?xml|<!doctype|---$', re.I)
# A line of a CoNLL file: a word, up to three more columns, and a tag.
_TAGGED = re.compile(r"\S+([ \t]\S+){0,3}[ \t](O|[BIESLU]-\w+)")
# What prose seldom has: a tab, a separator with no space or one word after it, or a tag.
_FIELDS = re.compile(r'\t|\||[,;](?!\s|\d{3}\b|$)|[,;] "?[\w-]+"?$|^__label__| (O|[BI]-[A-Z]+)$')


def format_of(file: SampleFile, form: str) -> str:
    """Return the file's format, as the entry's `format`, its suffix or its first lines show it."""
    suffix = file.path.suffix.lower()
    if file.path.stat().st_size > MOST_BYTES:
        raise SampleError(f"is over {MOST_BYTES >> 30} GB. Give a part of it.")
    if known := file.keys.format or FORMATS.get(suffix):
        return known
    if suffix not in _TEXT_SUFFIXES:
        raise SampleError(
            "is in a format that is not read. Save it as CSV, JSON or Parquet. If it is one of "
            "those, or plain text, under another name, say which, as in:",
            format="lines",
        )
    return _format_of_text(file, form)


def _format_of_text(file: SampleFile, form: str) -> str:
    """Return the format of a plain text file. Where it is in doubt, the user is asked to say."""
    keys = file.keys
    top = [line.strip() for line in file.top if line.strip()] or [""]
    uncommented = [line for line in top if not line.startswith("#")] or top
    is_tagged = all(map(_TAGGED.fullmatch, uncommented))
    if top[0].startswith("-DOCSTART-") or (is_tagged and not keys.columns):
        return "conll"
    if _MARKUP.match(top[0]):
        raise SampleError(
            'starts like JSON or other markup. Set `format = "lines"` if each line is one text. '
            "For lines of JSON:",
            format="jsonl",
        )
    has_table_keys = keys.text or keys.pair or keys.label or keys.columns or keys.separator
    if has_table_keys or _is_header(top[0]) or _most_lines(top, lambda line: "\t" in line):
        return "table"
    if form != "file" and _most_lines(top, _FIELDS.search):
        raise SampleError(
            'looks like a table. Set `format = "lines"` if each line is one text, or `text = '
            '"COLUMN"` if it has a header. If not, name its columns in order, as in:',
            columns=["text", "label"],
        )
    return "lines"


def _is_header(line: str) -> bool:
    """Return whether a line is the word "text", or has several of the usual names of columns."""
    names = {plain(cell) for cell in re.split("[\t,;|]", line)}
    return line.lower() == "text" or len(names & KNOWN) > 1


def _most_lines(lines: list[str], test: Callable[[str], object]) -> bool:
    """Return whether more than half of the lines pass the test, and at least two do."""
    passing = [line for line in lines if test(line)]
    return len(passing) > max(1, len(lines) / 2)


def read_records(file: SampleFile, file_format: str, form: str, custom: bool) -> Records:
    """Return the file's records. A `custom` task's table may have columns of any names."""
    if file_format == "lines":
        numbered = enumerate(file.lines(), 1)
        return ((number, line.strip()) for number, line in numbered if line.strip())
    readers = {"jsonl": _json_lines, "json": _json_array, "parquet": _parquet, "conll": conll}
    if file_format in readers:
        return readers[file_format](file)
    table = Table(file, any_header=custom or form == "record")
    columns = Columns.find(table.names, file.keys, form)
    return table.rows() if columns.text else table.typed_rows(label_column=columns.label)


def _json_lines(file: SampleFile) -> Records:
    for number, line in enumerate(file.lines(), start=1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply")
            raise SampleError(f"line {number} is not JSON ({reason}). Write one a line.") from None


def _json_array(file: SampleFile) -> Records:
    """Read a .json file, which may hold an array, SQuAD's articles, or a value on each line."""
    text = "".join(file.lines(MOST_BYTES)).strip()
    try:
        data, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError) as error:
        raise SampleError(f"is not JSON ({error}). Mend it.") from None
    if end < len(text):  # The datasets library writes JSON lines under this suffix.
        return _json_lines(file)
    if isinstance(data, dict) and "data" in data and '"paragraphs"' in text:
        return squad(data)
    if not isinstance(data, list):
        advice = 'In pandas, save it with to_json(orient="records").'
        raise SampleError(f"holds no array at its top level. {advice}")
    return enumerate(data, start=1)


def _parquet(file: SampleFile) -> Records:
    if is_lfs_pointer(file.path):
        raise SampleError(LFS_POINTER)
    try:
        import pyarrow.parquet
    except ImportError:
        raise SampleError("needs the extra [parquet]: pip install pyarrow") from None
    try:
        batches = pyarrow.parquet.ParquetFile(file.path).iter_batches(_PARQUET_BATCH_ROWS)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from enumerate(rows, start=1)
    except pyarrow.ArrowException as error:
        raise SampleError(f"is not Parquet, or is cut short ({brief(error)}).") from None
