"""Compares a saved tokenizer with the checkpoint's."""

import filecmp
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

Encoded = tuple[list[int], list[int]]  # Token ids and token types.

_WORDS_PROBED = 50
_AWKWARD = [
    "MiXed CASE",
    "naïve Ångström",
    "  two  spaces\tand a tab\n",
    "don't re-use 1,000.5",
    "",
]
VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "tokenizer.model",
    "*piece*.model",
    "spm.model",
)


def tokenizer_differences(
    original: Any, folder: Path, load: Callable[[], Any], texts: list[str], longest: int, side: str
) -> list[str]:
    """A line for each way in which the tokenizer saved in `folder` is not the `original`.

    Args:
        original: The checkpoint's tokenizer.
        folder: Where the other one is saved.
        load: Loads the saved one with transformers.
        texts: Ordinary sentences to encode with both.
        longest: The most tokens that the entry's `axes` allow.
        side: The side on which the task pads.
    """
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        return []
    vocabulary, probes = original.get_vocab(), _probes(original, texts)
    problems: list[str] = []

    def compare(label: str, encode: Callable[..., Encoded]) -> None:
        difference = _first_difference(original, encode, probes)
        if difference and not any(problem.endswith(difference) for problem in problems):
            problems.append(f"{label} {difference}")

    file, source = folder / "tokenizer.json", Path(original.name_or_path, "tokenizer.json")
    if (folder / "tokenizer_config.json").is_file() or not file.is_file():
        saved = load()
        compare("the saved tokenizer", partial(_encoded, saved))
        problems += _vocabulary_differences(vocabulary, saved.get_vocab())
        problems += _setting_differences(original, saved, longest, side)
    # Programs on the device read tokenizer.json directly, while transformers overrides parts of it.
    if file.is_file() and not (source.is_file() and filecmp.cmp(file, source, shallow=False)):
        from tokenizers import Tokenizer

        raw = Tokenizer.from_file(str(file))
        raw.no_padding()
        raw.no_truncation()
        compare("tokenizer.json", partial(_encoded_directly, raw))
        problems += _vocabulary_differences(vocabulary, raw.get_vocab())
    problems += _padding_problems(_read(file), original, longest, side)
    return list(dict.fromkeys(problems))


def _probes(tokenizer: Any, texts: list[str]) -> list[tuple[str, ...]]:
    """Texts on which tokenizers tend to differ, and one pair of texts."""
    vocabulary = sorted(tokenizer.get_vocab())
    words = vocabulary[:: max(1, len(vocabulary) // _WORDS_PROBED)]
    capitals = [word.upper() for word in words]
    singles = [*texts, *_AWKWARD, *words, *capitals, *tokenizer.get_added_vocab()]
    return [*((text,) for text in singles), tuple(texts[:2])]


def _first_difference(
    original: Any, encode: Callable[..., Encoded], probes: list[tuple[str, ...]]
) -> str:
    """How `encode` differs on the first probe that shows a difference, or an empty string."""
    for probe in probes:
        sides = zip(("ids", "token types"), _encoded(original, *probe), encode(*probe))
        for what, wanted, got in sides:
            if got != wanted:
                return (
                    f"gives {probe[0][:40]!r} the {what} {_start(got)}; "
                    f"the checkpoint's gives {_start(wanted)}"
                )
    return ""


def _setting_differences(original: Any, saved: Any, longest: int, side: str) -> Iterator[str]:
    for setting in ("padding_side", "truncation_side", "pad_token_id"):
        got, wanted = getattr(saved, setting), getattr(original, setting)
        if got != wanted and (setting, got) != ("padding_side", side):
            yield f"its {setting} is {got!r}; the checkpoint's is {wanted!r}"
    if saved.model_max_length < min(original.model_max_length, longest):
        yield (
            f"its model_max_length cuts texts at {saved.model_max_length} tokens, "
            f"and `axes` reaches {longest}"
        )


def _encoded_directly(raw: Any, *texts: str) -> Encoded:
    encoding = raw.encode(*texts)
    return encoding.ids, encoding.type_ids


def _fixed_padding(raw: Any) -> int:
    """The length to which a tokenizer.json pads every text, or 0."""
    strategy = (raw.get("padding") or {}).get("strategy")
    return int(strategy["Fixed"]) if isinstance(strategy, dict) else 0


def _padding_problems(raw: Any, original: Any, longest: int, side: str) -> Iterator[str]:
    """How the padding in a tokenizer.json would give a program that reads it a wrong batch."""
    padding, fixed = raw.get("padding"), _fixed_padding(raw)
    if not padding:
        return
    fix = "Call no_padding() on it before you save it."
    cut = (raw.get("truncation") or {}).get("max_length") or longest
    if 0 < fixed < min(cut, longest):
        yield (
            f"tokenizer.json pads to a fixed {fixed} tokens, and lets a text reach "
            f"{min(cut, longest)}, so the rows of a batch differ in length. {fix}"
        )
    if padding["direction"].lower() != side:
        yield f"tokenizer.json pads on the {padding['direction'].lower()}, not the {side}. {fix}"
    if original.pad_token_id not in (None, padding["pad_id"]):
        yield f"tokenizer.json pads with id {padding['pad_id']}, not {original.pad_token_id}. {fix}"


def tokenizer_caveats(
    original: Any, folder: Path, inputs: Iterable[str], longest: int, side: str, pad: int
) -> Iterator[str]:
    """Where the saved settings do not yield what the file needs, up to its longest input."""
    raw, settings = _read(folder / "tokenizer.json"), _read(folder / "tokenizer_config.json")
    if raw and (cut := (raw.get("truncation") or {}).get("max_length")) != longest:
        cuts = f"cuts texts at {cut} tokens" if cut else "never cuts a text"
        yield (
            f"tokenizer.json {cuts}, and `axes` ends at {longest}. "
            f"A program that reads it directly must call enable_truncation({longest})."
        )
    if (fixed := _fixed_padding(raw)) not in (0, longest):
        yield (
            f"tokenizer.json pads every text to {fixed} tokens, and `axes` ends at "
            f"{longest}. A program that reads it directly must call enable_padding() again."
        )
    if settings and settings.get("model_max_length") != longest:
        yield (
            f"The tokenizer's model_max_length is not {longest}, where `axes` ends, so pass "
            f"truncation=True and max_length={longest}."
        )
    if original.pad_token_id is None:
        yield f"The tokenizer has no padding token. Pad with id {pad}, on the {side}."
    elif settings and settings.get("padding_side", original.padding_side) != side:
        yield f'The tokenizer must pad on the {side}, so set padding_side="{side}".'
    given = settings.get("model_input_names") or original.model_input_names
    for name in {"token_type_ids", "attention_mask"}.intersection(inputs).difference(given):
        yield f"The tokenizer gives {name}, which the file needs, only with return_{name}=True."


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _start(ids: list[int]) -> str:
    return str(ids) if len(ids) <= 12 else f"{str(ids[:12])[:-1]}, ...]"


def _encoded(tokenizer: Any, *texts: str) -> Encoded:
    encoded = tokenizer(*texts, return_token_type_ids=True)
    return encoded["input_ids"], encoded["token_type_ids"]


def _vocabulary_differences(wanted: dict[str, int], got: dict[str, int]) -> list[str]:
    odd = sorted({token for token, _ in wanted.items() ^ got.items()})
    if not odd:
        return []
    example = f"{odd[0]!r} is {got.get(odd[0])}, not {wanted.get(odd[0])}"
    return [f"{len(odd)} tokens differ from the checkpoint's vocabulary: {example}"]
