"""CoNLL files: a line for each word, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from qualify.config.columns import TAGS, WORDS, plain
from qualify.config.sample_file import SampleError, SampleFile

_TAG = re.compile(r"O|[BIESLU][-_]\S+")
_PHRASE_TAGS = {"B-NP", "I-NP"}  # CoNLL-2003 has a column of these before its entities.


class _Line(NamedTuple):
    number: int
    cells: list[str]  # Empty between sentences.


def conll(file: SampleFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each sentence's first line, and its tokens and tags."""
    lines = _without_comments([_Line(n, _cells(text)) for n, text in enumerate(file.lines(), 1)])
    rows = [line for line in lines if line.cells]
    if not rows:
        return
    width = _require_one_width(rows, file.keys.columns)
    columns = [{line.cells[at] for line in rows} for at in range(width)]
    words, tags = _named(file.keys.columns) if file.keys.columns else _recognised(columns)
    for has_words, group in groupby(lines, key=lambda line: bool(line.cells)):
        if has_words:
            sentence = list(group)
            tokens = [line.cells[words] for line in sentence]
            labels = [line.cells[tags] for line in sentence]
            yield sentence[0].number, {"tokens": tokens, "tags": labels}


def _cells(text: str) -> list[str]:
    if text.startswith("-DOCSTART-"):
        return []
    cells = text.split("\t") if "\t" in text.strip() else text.split()
    return [cell.strip() for cell in cells if cell.strip()]


def _without_comments(lines: list[_Line]) -> list[_Line]:
    """A word may start with # too. Its line is then as wide as the others, and has a tag."""
    others = [line.cells for line in lines if line.cells and not line.cells[0].startswith("#")]
    widths, endings = {len(cells) for cells in others}, {cells[-1] for cells in others}

    def is_comment(cells: list[str]) -> bool:
        if not cells or not cells[0].startswith("#"):
            return False
        has_tag = cells[-1] in endings or _TAG.fullmatch(cells[-1])
        return not (has_tag and len(cells) in widths)

    return [line for line in lines if not is_comment(line.cells)]


def _require_one_width(rows: list[_Line], names: list[str] | None) -> int:
    usual = Counter(len(line.cells) for line in rows).most_common(1)[0][0]
    width = len(names) if names else usual
    for number, cells in rows:
        if len(cells) == 1:
            raise SampleError(f"line {number} has a word and no tag. Add one.")
        if len(cells) != width:
            others = "`columns` has" if names else "other lines have"
            raise SampleError(
                f"line {number} has {len(cells)} columns, and {others} {width}. If a word holds "
                "a space, put tabs between the columns."
            )
    return width


def _named(names: list[str]) -> tuple[int, int]:
    """The places of the words and of the tags."""
    words = [at for at, name in enumerate(names) if plain(name) in (*WORDS, "text")]
    tags = [at for at, name in enumerate(names) if plain(name) in (*TAGS, "label")]
    if len(words) != 1 or len(tags) != 1:
        raise SampleError('needs one of its `columns` to be called "tokens", and one "tags".')
    return words[0], tags[0]


def _recognised(columns: list[set[str]]) -> tuple[int, int]:
    """The places of the words and of the tags, from the values that each column holds."""
    is_numbered = len(columns) > 2 and all(re.fullmatch(r"[\d.-]+", cell) for cell in columns[0])
    words = int(is_numbered)
    tagged = [
        at
        for at, cells in enumerate(columns)
        if at > words
        and all(map(_TAG.fullmatch, cells))
        and cells != {"O"}
        and not cells & _PHRASE_TAGS
    ]
    if len(tagged) > 1:
        roles = {words: "tokens", tagged[0]: "tags"}
        raise SampleError(
            f"has tags in columns {tagged[0] + 1} and {tagged[1] + 1}. Say which are the model's:",
            format="conll",
            columns=[roles.get(at, "other") for at in range(len(columns))],
        )
    return words, tagged[0] if tagged else len(columns) - 1
