"""Compares a saved tokenizer with the checkpoint's."""

import filecmp
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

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
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        return []
    vocabulary = original.get_vocab()
    words = sorted(vocabulary)[:: max(1, len(vocabulary) // 50)]
    singles = [*texts, *_AWKWARD, *words, *(word.upper() for word in words)]
    probes = [(text,) for text in [*singles, *original.get_added_vocab()]] + [tuple(texts[:2])]
    problems: list[str] = []

    def compare(label: str, encode: Callable[..., tuple[list[int], list[int]]]) -> None:
        for probe in probes:
            wanted, got = _encoded(original, *probe), encode(*probe)
            if got != wanted:
                part = 0 if got[0] != wanted[0] else 1
                difference = (
                    f"gives {probe[0][:40]!r} the {('ids', 'token types')[part]} "
                    f"{_start(got[part])}; the checkpoint's gives {_start(wanted[part])}"
                )
                if not any(problem.endswith(difference) for problem in problems):
                    problems.append(f"{label} {difference}")
                return

    file, source = folder / "tokenizer.json", Path(original.name_or_path, "tokenizer.json")
    if (folder / "tokenizer_config.json").is_file() or not file.is_file():
        saved = load()
        compare("the saved tokenizer", lambda *probe: _encoded(saved, *probe))
        problems += _vocabulary_differences(vocabulary, saved.get_vocab())
        for setting in ("padding_side", "truncation_side", "pad_token_id"):
            theirs, ours = getattr(saved, setting), getattr(original, setting)
            if theirs != ours and (setting, theirs) != ("padding_side", side):
                problems.append(f"its {setting} is {theirs!r}; the checkpoint's is {ours!r}")
        if saved.model_max_length < min(original.model_max_length, longest):
            problems.append(
                f"its model_max_length cuts texts at {saved.model_max_length} tokens, "
                f"and `axes` reaches {longest}"
            )
    # Programs on the device read tokenizer.json directly, while transformers overrides parts of it.
    if file.is_file() and not (source.is_file() and filecmp.cmp(file, source, shallow=False)):
        from tokenizers import Tokenizer

        raw = Tokenizer.from_file(str(file))
        raw.no_padding()
        raw.no_truncation()
        compare("tokenizer.json", lambda *probe: ((e := raw.encode(*probe)).ids, e.type_ids))
        problems += _vocabulary_differences(vocabulary, raw.get_vocab())
    problems += _padding_problems(_read(file), original, longest, side)
    return list(dict.fromkeys(problems))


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


def _encoded(tokenizer: Any, *texts: str) -> tuple[list[int], list[int]]:
    encoded = tokenizer(*texts, return_token_type_ids=True)
    return encoded["input_ids"], encoded["token_type_ids"]


def _vocabulary_differences(wanted: dict[str, int], got: dict[str, int]) -> list[str]:
    odd = sorted({token for token, _ in wanted.items() ^ got.items()})
    if not odd:
        return []
    example = f"{odd[0]!r} is {got.get(odd[0])}, not {wanted.get(odd[0])}"
    return [f"{len(odd)} tokens differ from the checkpoint's vocabulary: {example}"]
