"""Works out which of the model's classes each label in the samples means.

A label may be a class's name, in upper or lower case, or its number. The entry's `samples.classes`
can list other labels, one for each class in the model's order.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from qualify.config.entry import Entry
from qualify.config.samples import Sample
from qualify.config.toml_lines import toml
from qualify.errors import Unjudged

_MOST_CLASSES_IN_EXAMPLE = 12  # More would not fit a line of advice.


def _normalised(label: object) -> str:
    """Return the label in the spelling in which labels are compared.

    A spreadsheet may write the number 1 as 1.0, and macOS an accent as a letter of its own.
    """
    text = unicodedata.normalize("NFC", str(label).casefold())
    return re.sub(r"^\+?(-?\d+)(\.0+)?$", r"\1", text)


def only_names_folders(transcribed: Iterable[tuple[Sample, str | None]]) -> bool:
    """Whether recordings lie in folders for their speakers or splits, and not for what is said.

    Each sample comes with the model's transcript. A folder's name is read as its files' label.
    """
    return all(
        isinstance(sample.value, Path)
        and sample.label in (None, "", sample.value.parent.name)
        and str(sample.label).casefold() != str(transcript).casefold()
        for sample, transcript in transcribed
    )


class Classes:
    """Maps the samples' labels to the names of the model's classes.

    `caveat` says what had to be assumed, if anything.
    """

    def __init__(self, entry: Entry, names: Sequence[str], labels: Iterable[str | None]) -> None:
        """`names` are the model's classes. The samples' `labels` show whether they count from 1."""
        self._by_name = {_normalised(name): name for name in names}
        # For labels that stand for a position among the model's classes.
        self._by_position = {str(index): name for index, name in enumerate(names)}
        self.caveat = ""
        if not entry.samples or not names:
            return
        count = len(names)
        numbers = {int(_normalised(label)) for label in set(labels) if self.is_number(label or "")}
        order: Sequence[object] = entry.samples.classes or ()
        if not order and numbers == set(range(1, count + 1)):
            order = sorted(numbers)
            self.caveat = f"The labels 1 to {count} were taken for classes 0 to {count - 1}."
        ordered_labels = list(map(_normalised, order))
        if len(set(ordered_labels)) == len(ordered_labels) == count:
            self._by_name = {}
            self._by_position = dict(zip(ordered_labels, names))
        elif order:
            raise _needs_classes(entry, "`classes` does not fit", numbers, count)
        elif numbers - set(range(count)):
            # One number that is no class puts the meaning of all the others in doubt.
            problem = f"has labels from {min(numbers)} to {max(numbers)}"
            raise _needs_classes(entry, problem, numbers, count)

    def is_number(self, label: str) -> bool:
        """Whether the label gives a class by its number, and so holds if the class is renamed."""
        text = _normalised(label)
        return bool(re.fullmatch(r"-?\d{1,18}", text)) and text not in self._by_name

    def meaning(self, label: str) -> str:
        """Return the name of the class that the label means, or else the label itself."""
        text = _normalised(label)
        fallback = text if self.is_number(label) else label
        return self._by_name.get(text) or self._by_position.get(text, fallback)


def _needs_classes(entry: Entry, problem: str, numbers: set[int], count: int) -> Unjudged:
    """Return an error that shows how to write `samples.classes` for a model of `count` classes.

    `numbers` are the numeric labels that the samples have.
    """
    assert entry.samples
    example: Sequence[object]
    if count > _MOST_CLASSES_IN_EXAMPLE:
        example = ["..."]
    elif len(numbers) == count:
        example = sorted(numbers)
    else:
        example = list(range(count))
    line = toml(entry.samples.written() | {"classes": example})
    return Unjudged(
        f"{entry.where('samples')}: {entry.samples.path} {problem}, and the model's classes are "
        f"0 to {count - 1}",
        [f"Give one label for each class, in the model's order, as in: samples = {line}"],
    )
