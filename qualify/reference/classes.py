"""Which of the model's classes each label of the samples means."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from qualify.config.entry import Entry
from qualify.config.samples import Sample
from qualify.config.toml_lines import toml
from qualify.errors import Unjudged


def _plain(label: object) -> str:
    """A spreadsheet may write the number 1 as 1.0, and macOS an accent as a letter of its own."""
    text = unicodedata.normalize("NFC", str(label).casefold())
    return re.sub(r"^\+?(-?\d+)(\.0+)?$", r"\1", text)


def only_names_folders(heard: Iterable[tuple[Sample, str | None]]) -> bool:
    """Whether recordings lie in folders for their speakers or splits, and not for what is said."""
    return all(
        isinstance(sample.value, Path)
        and sample.label in (None, "", sample.value.parent.name)
        and str(sample.label).casefold() != str(transcript).casefold()
        for sample, transcript in heard
    )


class Classes:
    def __init__(self, entry: Entry, names: Sequence[str], labels: Iterable[str | None]) -> None:
        """`names` are the model's. `labels` are the samples', which show how those are counted."""
        self._by_name = {_plain(name): name for name in names}
        self._by_place = {str(at): name for at, name in enumerate(names)}
        self.caveat = ""
        keys, count = entry.samples, len(names)
        if not keys or not names:
            return
        numbers = {int(_plain(label)) for label in set(labels) if self.is_number(label or "")}
        order: Sequence[object] = keys.classes or ()
        if not order and numbers == set(range(1, count + 1)):
            order = sorted(numbers)
            self.caveat = f"The labels 1 to {count} were taken for classes 0 to {count - 1}."
        if len(set(map(_plain, order))) == count == len(order):
            self._by_name, self._by_place = {}, dict(zip(map(_plain, order), names))
        elif order or numbers - set(range(count)):
            # One number that is no class puts the meaning of all the others in doubt.
            found = "`classes` does not fit"
            if not order:
                found = f"has labels from {min(numbers)} to {max(numbers)}"
            example = sorted(numbers) if len(numbers) == count else list(range(count))
            line = toml(keys.written() | {"classes": example if count <= 12 else ["..."]})
            raise Unjudged(
                f"{entry.where('samples')}: {keys.path} {found}, and the model's classes are "
                f"0 to {count - 1}",
                [f"Give one label for each class, in the model's order, as in: samples = {line}"],
            )

    def is_number(self, label: str) -> bool:
        """Whether it gives a class by its place, and so still holds if the class is renamed."""
        plain = _plain(label)
        return bool(re.fullmatch(r"-?\d{1,18}", plain)) and plain not in self._by_name

    def meaning(self, label: str) -> str:
        """The class's name, or else the label itself."""
        plain = _plain(label)
        unknown = plain if self.is_number(label) else label
        return self._by_name.get(plain) or self._by_place.get(plain, unknown)
