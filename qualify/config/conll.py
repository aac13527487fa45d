"""Reads CoNLL files: a line for each word, and a blank line after each sentence.

A line has columns, such as `Paris NNP B-NP B-LOC`. Dialects differ in which columns they have, so
the words and the entities' tags are found by their values, unless the entry names the `columns`.
"""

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
    """Yield the number of each sentence's first line, and a record of its tokens and tags."""
    lines = [_Line(number, _cells(text)) for number, text in enumerate(file.lines(), 1)]
    lines = _without_comments(lines)
    rows = [line for line in lines if line.cells]
    if not rows:
        return
    width = _require_one_width(rows, file.keys.columns)
    if file.keys.columns:
        word_column, tag_column = _named(file.keys.columns)
    else:
        values = [{line.cells[index] for line in rows} for index in range(width)]
        word_column, tag_column = _recognised(values)
    for has_words, group in groupby(lines, key=lambda line: bool(line.cells)):
        if has_words:
            sentence = list(group)
            tokens = [line.cells[word_column] for line in sentence]
            tags = [line.cells[tag_column] for line in sentence]
            yield sentence[0].number, {"tokens": tokens, "tags": tags}


def _cells(text: str) -> list[str]:
    """Split a line at its tabs, or at its spaces if it has none. A document's start is blank."""
    if text.startswith("-DOCSTART-"):
        return []
    cells = text.split("\t") if "\t" in text.strip() else text.split()
    return [cell.strip() for cell in cells if cell.strip()]


def _without_comments(lines: list[_Line]) -> list[_Line]:
    """Return the lines that are not comments, which start with #.

    A word may start with # too. Its line is then as wide as the others, and has a tag.
    """
    others = [line.cells for line in lines if line.cells and not line.cells[0].startswith("#")]
    widths = {len(cells) for cells in others}
    endings = {cells[-1] for cells in others}

    def is_comment(cells: list[str]) -> bool:
        if not cells or not cells[0].startswith("#"):
            return False
        has_tag = cells[-1] in endings or _TAG.fullmatch(cells[-1])
        return not (has_tag and len(cells) in widths)

    return [line for line in lines if not is_comment(line.cells)]


def _require_one_width(rows: list[_Line], names: list[str] | None) -> int:
    """Return the number of columns, which every line must have."""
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
    """Return the indices of the words' and the tags' columns, going by the entry's names."""
    words = [index for index, name in enumerate(names) if plain(name) in (*WORDS, "text")]
    tags = [index for index, name in enumerate(names) if plain(name) in (*TAGS, "label")]
    if len(words) != 1 or len(tags) != 1:
        raise SampleError('needs one of its `columns` to be called "tokens", and one "tags".')
    return words[0], tags[0]


def _recognised(columns: list[set[str]]) -> tuple[int, int]:
    """Return the indices of the words' and the tags' columns, going by each column's values."""
    is_numbered = len(columns) > 2 and all(re.fullmatch(r"[\d.-]+", cell) for cell in columns[0])
    word_column = 1 if is_numbered else 0
    tagged = [
        index for index in range(word_column + 1, len(columns)) if _holds_entities(columns[index])
    ]
    if len(tagged) > 1:
        roles = {word_column: "tokens", tagged[0]: "tags"}
        raise SampleError(
            f"has tags in columns {tagged[0] + 1} and {tagged[1] + 1}. Say which are the model's:",
            format="conll",
            columns=[roles.get(index, "other") for index in range(len(columns))],
        )
    tag_column = tagged[0] if tagged else len(columns) - 1
    return word_column, tag_column


def _holds_entities(values: set[str]) -> bool:
    """Return whether a column's values are the tags of entities, and not those of phrases."""
    return all(map(_TAG.fullmatch, values)) and values != {"O"} and not values & _PHRASE_TAGS
