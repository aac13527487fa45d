"""Labels that are more than a word, and those of them that a record holds: tags and answers."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qualify.config.columns import TAGS, WORDS, plain
from qualify.config.sample_file import SampleError

Size = tuple[int, int]  # Height and width.
_PRINTED = re.compile(r"\[\]|[\[{]+\s*['\"].*[\]}]", re.S)


@dataclass(frozen=True)
class Truth:
    kind: str  # "tags", "span", "objects" or "mask".
    value: Any
    words: tuple[str, ...] = ()  # Those that the tags are for.
    may_abstain: bool = False  # Some of the file's questions have no answer.
    class_list: tuple[str, ...] = ()  # The names of objects whose labels are numbers.
    # The picture's size as the boxes were drawn on it, if the file states one.
    drawn_on: Size | None = None
    in_shares: bool = False  # The file gave its boxes as shares, which fit any size.


def of_record(record: dict[str, Any]) -> Truth | None:
    fields = {plain(name): value for name, value in record.items()}
    words, tags = (next((fields[n] for n in names if n in fields), None) for names in (WORDS, TAGS))
    if isinstance(words, list) and isinstance(tags, list):
        if len(words) != len(tags):
            raise SampleError(f"has {len(words)} tokens and {len(tags)} tags. Give one for each.")
        return Truth("tags", list(map(str, tags)), tuple(map(str, words)))
    answers = fields.get("answers", fields.get("answer")) if "context" in fields else None
    if answers is None or answers != answers:  # pandas writes a missing one as NaN.
        return None
    texts = [text for text in _answer_texts(answers) if text.strip()]
    return Truth("span", texts, may_abstain=not texts or "isimpossible" in fields)


def _answer_texts(answers: Any) -> list[str]:
    """From one answer, a list of them, or the dict in which the datasets library keeps them."""
    if isinstance(answers, str) and _PRINTED.fullmatch(answers):
        answers = _from_printed(answers)
    if isinstance(answers, dict):
        if "text" not in answers:
            raise SampleError("has an answer with no `text`. Give each answer one.")
        return _answer_texts(answers["text"])
    if isinstance(answers, list):
        return [text for answer in answers for text in _answer_texts(answer)]
    return [] if answers is None else [str(answers)]


def _from_printed(text: str) -> Any:
    """A list or dict that was saved in a cell of a table."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
        # numpy prints no commas, and Python would join its strings into one.
        if repr(value := ast.literal_eval(text)) == text:
            return value
    raise SampleError("has answers that are a printed array, not text. Save the file as JSONL.")


def squad(data: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        paragraphs = (own for article in data["data"] for own in article["paragraphs"])
        asked = [qa | {"context": own["context"]} for own in paragraphs for qa in own["qas"]]
    except (KeyError, TypeError) as error:
        raise SampleError(f"is not in SQuAD's form: it lacks {error}.") from None
    return enumerate(asked, start=1)
