"""The records of a file of samples in any format, each with its line or place."""

import json
import re
from collections.abc import Iterator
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
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jl"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".json": "json",
    **dict.fromkeys((".conll", ".iob", ".bio"), "conll"),
}
_MARKUP = re.compile(r'[\[{]$|\[?\{\s*["\'\\]|\[+["\d].*\],?$|<\?xml|<!doctype|---$', re.I)
_TAGGED = re.compile(r"\S+([ \t]\S+){0,3}[ \t](O|[BIESLU]-\w+)")
# What prose seldom has: a tab, a separator with no space or one word after it, or a tag.
_FIELDS = re.compile(r'\t|\||[,;](?!\s|\d{3}\b|$)|[,;] "?[\w-]+"?$|^__label__| (O|[BI]-[A-Z]+)$')


def format_of(file: SampleFile, form: str) -> str:
    """Its suffix says it. A text file that may hold more than one input a line is not guessed."""
    keys, suffix = file.keys, file.path.suffix.lower()
    if file.path.stat().st_size > MOST_BYTES:
        raise SampleError(f"is over {MOST_BYTES >> 30} GB. Give a part of it.")
    if known := keys.format or FORMATS.get(suffix):
        return known
    if suffix not in (".txt", ".text", ".lst", ".list", ""):
        raise SampleError(
            "is in a format that is not read. Save it as CSV, JSON or Parquet. If it is one of "
            "those, or plain text, under another name, say which, as in:",
            format="lines",
        )
    top = [line.strip() for line in file.top if line.strip()] or [""]
    words = [line for line in top if not line.startswith("#")] or top
    if top[0].startswith("-DOCSTART-") or (all(map(_TAGGED.fullmatch, words)) and not keys.columns):
        return "conll"
    if _MARKUP.match(top[0]):
        raise SampleError(
            'starts like JSON or other markup. Set `format = "lines"` if each line is one text. '
            "For lines of JSON:",
            format="jsonl",
        )
    named = top[0].lower() == "text" or len({*map(plain, re.split("[\t,;|]", top[0]))} & KNOWN) > 1
    tabbed = sum("\t" in line for line in top) > max(1, len(top) / 2)
    if named or tabbed or keys.text or keys.pair or keys.label or keys.columns or keys.separator:
        return "table"
    if form != "file" and sum(bool(_FIELDS.search(line)) for line in top) > max(1, len(top) / 2):
        raise SampleError(
            'looks like a table. Set `format = "lines"` if each line is one text, or `text = '
            '"COLUMN"` if it has a header. If not, name its columns in order, as in:',
            columns=["text", "label"],
        )
    return "lines"


def read_records(file: SampleFile, kind: str, form: str, custom: bool) -> Records:
    if kind == "lines":
        return ((at, line.strip()) for at, line in enumerate(file.lines(), 1) if line.strip())
    readers = {"jsonl": _json_lines, "json": _json_array, "parquet": _parquet, "conll": conll}
    if kind in readers:
        return readers[kind](file)
    table = Table(file, any_header=custom or form == "record")
    columns = Columns.find(table.names, file.keys, form)
    return table.rows() if columns.text else table.typed_rows(but=columns.label)


def _json_lines(file: SampleFile) -> Records:
    for number, line in enumerate(file.lines(), start=1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply")
            raise SampleError(f"line {number} is not JSON ({reason}). Write one a line.") from None


def _json_array(file: SampleFile) -> Records:
    text = "".join(file.lines(MOST_BYTES)).strip()
    try:
        data, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError) as error:
        raise SampleError(f"is not JSON ({error}). Mend it.") from None
    if end < len(text):  # datasets writes lines under this name.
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
        batches = pyarrow.parquet.ParquetFile(file.path).iter_batches(1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), start=1)
    except pyarrow.ArrowException as error:
        raise SampleError(f"is not Parquet, or is cut short ({brief(error)}).") from None
