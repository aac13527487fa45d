"""Labels that are more than a word: tags, answers to a question, boxes and masks.

`Truth` holds any of them. This module also reads the two kinds that a record can hold, which are
a tag for each word and the answers to a question.
"""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qualify.config.columns import TAGS, WORDS, plain
from qualify.config.sample_file import SampleError

Size = tuple[int, int]  # Height and width.
# A list or dict that was written as text, such as ['a', 'b'].
_PRINTED = re.compile(r"\[\]|[\[{]+\s*['\"].*[\]}]", re.S)


@dataclass(frozen=True)
class Truth:
    """The structured label of one sample.

    Its `value` depends on its `kind`. "tags" has a tag for each word, "span" has the right answers
    as texts, "objects" has a dict with `label` and `box` for each, and "mask" has a picture's path.
    """

    kind: str
    value: Any
    words: tuple[str, ...] = ()  # The words that the tags are for.
    may_abstain: bool = False  # Some of the file's questions have no answer.
    class_list: tuple[str, ...] = ()  # The names of objects whose labels are numbers.
    # The picture's size as the boxes were drawn on it, if the file states one.
    drawn_on: Size | None = None
    in_shares: bool = False  # The file gave its boxes as shares, which fit any size.


def of_record(record: dict[str, Any]) -> Truth | None:
    """Return the tags or the answers that a record holds, or None if it has neither."""
    fields = {plain(name): value for name, value in record.items()}
    words = _first_field(fields, WORDS)
    tags = _first_field(fields, TAGS)
    if isinstance(words, list) and isinstance(tags, list):
        if len(words) != len(tags):
            raise SampleError(f"has {len(words)} tokens and {len(tags)} tags. Give one for each.")
        return Truth("tags", list(map(str, tags)), tuple(map(str, words)))
    if "context" not in fields:
        return None
    answers = _first_field(fields, ("answers", "answer"))
    if answers is None or answers != answers:  # pandas writes a missing one as NaN.
        return None
    texts = [text for text in _answer_texts(answers) if text.strip()]
    return Truth("span", texts, may_abstain=not texts or "isimpossible" in fields)


def _first_field(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Return the value of the first of these fields that is there, or None."""
    return next((fields[name] for name in names if name in fields), None)


def _answer_texts(answers: Any) -> list[str]:
    """Return the texts of one answer, of a list, or of the datasets library's dict of lists."""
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
    """Return the list or dict that was saved in a table's cell, as JSON or as Python prints it."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass  # It may be in Python's notation.
    try:
        value = ast.literal_eval(text)
        # numpy prints no commas, and Python would join its strings into one.
        if repr(value) == text:
            return value
    except (ValueError, SyntaxError, TypeError, RecursionError):
        pass  # The error below tells the user, without quoting the sample.
    raise SampleError("has answers that are a printed array, not text. Save the file as JSONL.")


def squad(data: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    """Return a numbered record for each question of a SQuAD file, with its paragraph's context."""
    questions = []
    try:
        for article in data["data"]:
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    questions.append(question | {"context": paragraph["context"]})
    except (KeyError, TypeError) as error:
        raise SampleError(f"is not in SQuAD's form: it lacks {error}.") from None
    return enumerate(questions, start=1)
