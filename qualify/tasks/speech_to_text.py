"""Whisper: an encoder for a clip of audio, and a decoder that writes its transcript."""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qualify.calls import STEPS
from qualify.portable.runners.decoding import NEXT
from qualify.task import Axis, Output, Row
from qualify.tasks._shared.audio import (
    SPEECH,
    extractor_differences,
    known_recording,
    make_audio,
    read_audio,
)
from qualify.tasks._shared.generation import DECODER_PROMPT, GenerationTask
from qualify.tasks._shared.text import sentences

_FEATURES = "input_features"
_STEPS = 128
_LOG_MEL = (
    "power = |FFT(window x frame)|^2; x = log10(max(mel_filters power, least_mel_power)); "
    "then (max(x, max(x) - 8) + 4) / 4"
)
_SETTINGS = ("sampling_rate", "feature_size", "hop_length", "n_fft", "chunk_length")


class SpeechToText(GenerationTask):
    axes = {"batch": (1, 2), "sequence": Axis(1, 4), STEPS: Axis(1, _STEPS)}
    option_types = {
        **GenerationTask.option_types,
        "language": str,
        "task": Literal["transcribe", "translate"],
    }
    sample_form = "file"
    row_contents = ("natural", "noise", "silence")

    def load(self) -> Any:
        model = self._load_model("AutoModelForSpeechSeq2Seq")
        if not hasattr(self._config, "max_target_positions"):
            raise NotImplementedError("speech-to-text is for Whisper's kin; write a custom task")
        self._extractor = self._preprocessor("AutoFeatureExtractor")
        self._tokenizer = self._preprocessor("AutoTokenizer")
        self._prompt, self._positions = self._task_tokens(model), self._config.max_target_positions
        self.inputs = {_FEATURES: ("batch",), DECODER_PROMPT: ("batch", "sequence")}
        steps = Axis(1, min(_STEPS, self._positions - len(self._prompt)))
        # Its decoder takes no mask, so all rows have prompts of one length.
        self.axes = self.axes | {"sequence": Axis(1, len(self._prompt), pads=False), STEPS: steps}
        self._prepare_loop(model, Output(("batch",), "none"))
        return model

    def _task_tokens(self, model: Any) -> list[int]:
        """The decoder's prompt, whose tokens ask for one language and task, without timestamps."""
        settings = model.generation_config
        tokens, self._writes_english = [settings.decoder_start_token_id], True
        if getattr(settings, "is_multilingual", False):
            language, task = self._language(settings), self._task(settings)
            tokens += [settings.lang_to_id[language], settings.task_to_id[task]]
            self._writes_english = language == "<|en|>" or task == "translate"
        elif self.options.get("task", "") == "translate":
            raise NotImplementedError("options.task: an English-only checkpoint cannot translate")
        return [*tokens, *filter(None, [getattr(settings, "no_timestamps_token_id", None)])]

    def _language(self, settings: Any) -> str:
        """The language's token, from the entry or else from the checkpoint."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        given = self.options.get("language", "") or getattr(settings, "language", None)
        given = given or self._forced(settings, settings.lang_to_id)
        if not given:
            text = "No language is set, so English was asked for. `options.language` sets another."
            self.signoff_caveats = [*self.signoff_caveats, text]
        name = str(given or "en").lower().strip("<|>")
        if (token := f"<|{TO_LANGUAGE_CODE.get(name, name)}|>") not in settings.lang_to_id:
            known = ", ".join(sorted(name.strip("<|>") for name in settings.lang_to_id))
            raise NotImplementedError(f"options.language must be one of {known}")
        return token

    def _task(self, settings: Any) -> str:
        given = self.options.get("task", "") or getattr(settings, "task", None)
        # transformers drops the forced tokens once a language is named.
        if not (given or self.options.get("language", "") or getattr(settings, "language", None)):
            given = self._forced(settings, settings.task_to_id)
        return str(given or "transcribe")

    def _forced(self, settings: Any, ids: dict[str, int]) -> str | None:
        """Which of `ids` is forced. Older checkpoints keep their language and task that way."""
        forced = getattr(settings, "forced_decoder_ids", None)
        forced = forced or getattr(self._config, "forced_decoder_ids", None) or ()
        return next((name for name in ids for _, token in forced if ids[name] == token), None)

    def transcript_normaliser(self) -> dict[str, Any]:
        spellings = getattr(self._tokenizer, "english_spelling_normalizer", None) or {}
        return {"is_english": self._writes_english, "spellings": spellings}

    @cached_property
    def _speech(self) -> np.ndarray:
        return read_audio(SPEECH, self._extractor.sampling_rate, self._extractor.n_samples)

    @cached_property
    def _prose(self) -> np.ndarray:
        return np.array(
            self._tokenizer(" ".join(sentences()), add_special_tokens=False)["input_ids"]
        )

    def _features(self, wave: np.ndarray) -> np.ndarray:
        made = self._extractor(wave, sampling_rate=self._extractor.sampling_rate)
        return np.asarray(made[_FEATURES][0], np.float32)

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        most = self._extractor.n_samples
        wave = make_audio(content, int(most * rng.uniform(0.2, 1) ** 2), self._speech, rng)
        words = np.roll(self._prose, -rng.integers(len(self._prose)))
        tokens = np.append(self._prompt, np.resize(words, sizes["sequence"] + sizes[STEPS]))
        prompt, following = np.split(tokens.astype(np.int64), [sizes["sequence"]])
        return {
            _FEATURES: self._features(wave),
            DECODER_PROMPT: prompt,
            NEXT: following[: sizes[STEPS]],
        }

    def encode(self, sample: Any) -> Row:
        if len(self._prompt) not in Axis.of(self.axes["sequence"]).sizes:
            raise ValueError(f"its prompt has {len(self._prompt)} tokens: widen `axes.sequence`")
        most = self._extractor.n_samples
        wave = read_audio(sample, self._extractor.sampling_rate, most)
        if len(wave) > most:
            self.truncated_samples += 1
        prompt = np.array(self._prompt, np.int64)
        return self._with_continuation({_FEATURES: self._features(wave), DECODER_PROMPT: prompt})

    def samples(self) -> list[Any]:
        half = len(self._speech) // 2
        return [self._speech, self._speech[:half], self._speech[half:]]

    def preprocessing(self) -> dict[str, Any]:
        extractor = self._extractor
        return {
            "sample_rate": extractor.sampling_rate,
            "channels": 1,
            "range": [-1, 1],
            "pad_or_cut_to_samples": extractor.n_samples,
            "mel_bands": extractor.feature_size,
            "fft_size": extractor.n_fft,
            "hop": extractor.hop_length,
            "reflect_at_each_end": extractor.n_fft // 2,
            "frames": extractor.nb_max_frames,
            "window": np.hanning(extractor.n_fft + 1)[:-1].astype(np.float32),
            "mel_filters": np.asarray(extractor.mel_filters, np.float32).T,
            "least_mel_power": 1e-10,
            "features": _LOG_MEL,
            "decoder_prompt": self._prompt,
        }

    def known_input(self) -> tuple[str, bytes, Any]:
        return known_recording(
            self._speech[: self._extractor.n_samples], self._extractor.sampling_rate
        )

    def text_of(self, tokens: list[int]) -> str:
        return super().text_of(tokens).strip()

    def save_processor(self, folder: Path) -> None:
        super().save_processor(folder)
        self._extractor.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    def processor_differences(self, folder: Path) -> list[str]:
        problems = []
        if any(folder.glob("*processor_config.json")):
            saved = self._pretrained("AutoFeatureExtractor", folder)
            problems += extractor_differences(saved, self._extractor, _SETTINGS)
        if any(folder.glob("tokenizer*.json")):
            saved = self._pretrained("AutoTokenizer", folder, config=self._config)
            if saved.get_vocab() != self._tokenizer.get_vocab():
                problems.append("its tokenizer decodes ids differently from the checkpoint's")
        return problems
