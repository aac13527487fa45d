"""Which fields of a record hold the input, its pair and its label."""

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
_OTHER_LABELS = ("transcription", "intent", "category", "sentiment")
KNOWN = {*FILES, *TEXTS, *WORDS, *_PAIRS, *_LABELS, *_OTHER_LABELS, "context", "id"}


@lru_cache(4096)  # It is asked for each field of each row.
def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


@dataclass(frozen=True)
class Columns:
    text: str | None = None  # None: the task reads the record whole.
    pair: str | None = None
    label: str | None = None
    names_file: bool = False

    @classmethod
    def find(cls, header: list[str], keys: SampleKeys, form: str) -> "Columns":
        chosen = {key: name for key in ("text", "pair", "label") if (name := getattr(keys, key))}
        taken = set(map(plain, chosen.values()))

        def column(key: str, *tiers: tuple[str, ...]) -> str | None:
            for usual in tiers:
                wanted = {plain(chosen[key])} if key in chosen else set(usual) - taken
                matches = [name for name in header if plain(name) in wanted]
                matches = [chosen[key]] if chosen.get(key) in matches else matches
                if len(matches) > 1:
                    names = " and ".join(map(repr, matches))
                    problem = f"is ambiguous: {names} could each be the {key}. Choose, as in:"
                    raise SampleError(problem, **{key: matches[0]})
                if matches:
                    taken.add(plain(matches[0]))
                    return matches[0]
            if key in chosen:
                raise SampleError(f"has no column {chosen[key]!r}. {suggest(chosen[key], header)}")
            return None

        fields = {plain(name) for name in header} - {"label", "id"} - taken
        lone = len(fields) == 1 and fields <= {*TEXTS, *FILES} - {"question"}
        if form == "record" and not (keys.text or lone):
            return cls(label=column("label", _LABELS))
        text = column("text", *((FILES, TEXTS) if form == "file" else (TEXTS, WORDS, FILES)))
        names_file = form == "file" or plain(text or "") in FILES
        pair = column("pair", _PAIRS, ("context",) * (plain(text or "") == "question"))
        # Beside a recording, the text is what was said.
        label = column("label", _LABELS, _OTHER_LABELS, ("text", "sentence") * names_file)
        return cls(text, text and pair, label, names_file)

    @property
    def taken(self) -> dict[str, str]:
        roles = {
            "file" if self.names_file else "text": self.text,
            "pair": self.pair,
            "label": self.label,
        }
        return {role: name for role, name in roles.items() if name is not None}
