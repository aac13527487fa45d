"""Finds which fields of a record hold the input, its pair and its label.

The entry may name them. Otherwise they are known by their usual names, which are listed here as
`plain` spells them: "File_Name" and "file name" are both "filename".
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from qualify.config.keys import SampleKeys
from qualify.config.sample_file import SampleError
from qualify.errors import suggest

FILES = (
    *("file", "filename", "filepath", "path", "audio", "image"),
    *("audiofilepath", "audiopath", "imagepath"),
)
TEXTS = ("text", "text1", "texta", "sentence", "sentence1", "input", "query", "premise", "question")
WORDS = ("tokens", "words")
TAGS = ("nertags", "tags", "ner", "labels")
_PAIRS = ("textpair", "pair", "text2", "textb", "sentence2", "passage", "document", "hypothesis")
_LABELS = ("label", "labels", "class", "target", "transcript")
# These are labels only in a record that has none of the fields above.
_OTHER_LABELS = ("transcription", "intent", "category", "sentiment")
KNOWN = {*FILES, *TEXTS, *WORDS, *_PAIRS, *_LABELS, *_OTHER_LABELS, "context", "id"}


@lru_cache(4096)  # It is asked for each field of each row.
def plain(name: str) -> str:
    """Return a field's name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).casefold()


@dataclass(frozen=True)
class Columns:
    """The names of the fields that hold a sample's input, its second text and its label."""

    text: str | None = None  # None: the task reads the record whole.
    pair: str | None = None
    label: str | None = None
    names_file: bool = False  # The field `text` holds a file's path.

    @classmethod
    def find(cls, header: list[str], keys: SampleKeys, form: str) -> "Columns":
        """Return the columns among the names in `header`. `form` is the task's `sample_form`."""
        finder = _ColumnFinder(header, keys)
        if form == "record" and not (keys.text or finder.has_lone_input()):
            return cls(label=finder.take("label", [_LABELS]))
        text = finder.take("text", [FILES, TEXTS] if form == "file" else [TEXTS, WORDS, FILES])
        text_name = plain(text or "")
        names_file = form == "file" or text_name in FILES

        pair_tiers: list[tuple[str, ...]] = [_PAIRS]
        if text_name == "question":
            pair_tiers.append(("context",))
        pair = finder.take("pair", pair_tiers)

        label_tiers: list[tuple[str, ...]] = [_LABELS, _OTHER_LABELS]
        if names_file:  # Beside a recording, the text is what was said.
            label_tiers.append(("text", "sentence"))
        label = finder.take("label", label_tiers)
        return cls(text, text and pair, label, names_file)  # There is no pair without a text.

    @property
    def taken(self) -> dict[str, str]:
        """The name of each column that is used, by its role."""
        roles = {
            "file" if self.names_file else "text": self.text,
            "pair": self.pair,
            "label": self.label,
        }
        return {role: name for role, name in roles.items() if name is not None}


class _ColumnFinder:
    """Gives each role a column of the header, and no column two roles by guessing."""

    def __init__(self, header: list[str], keys: SampleKeys) -> None:
        self._header = header
        roles = {"text": keys.text, "pair": keys.pair, "label": keys.label}
        self._named_by_entry = {role: name for role, name in roles.items() if name}
        self._taken = {plain(name) for name in self._named_by_entry.values()}

    def has_lone_input(self) -> bool:
        """Return whether the only field besides a label and an id is a text or a file."""
        fields = {plain(name) for name in self._header} - {"label", "id"} - self._taken
        inputs = {*TEXTS, *FILES} - {"question"}
        return len(fields) == 1 and fields <= inputs

    def take(self, role: str, tiers: list[tuple[str, ...]]) -> str | None:
        """Return the role's column: the entry's choice, or else one that has a usual name.

        `tiers` are groups of usual names, the likeliest first. Returns None if none is there.
        """
        if named := self._named_by_entry.get(role):
            if named in self._header:
                return named
            column = self._only_match(role, {plain(named)})
            if column is not None:
                return column
            raise SampleError(f"has no column {named!r}. {suggest(named, self._header)}")
        for usual_names in tiers:
            if column := self._only_match(role, set(usual_names) - self._taken):
                return column
        return None

    def _only_match(self, role: str, wanted: set[str]) -> str | None:
        """Take and return the column whose plain name is among `wanted`, if there is one."""
        matches = [name for name in self._header if plain(name) in wanted]
        if len(matches) > 1:
            names = " and ".join(map(repr, matches))
            problem = f"is ambiguous: {names} could each be the {role}. Choose, as in:"
            raise SampleError(problem, **{role: matches[0]})
        if not matches:
            return None
        self._taken.add(plain(matches[0]))
        return matches[0]
