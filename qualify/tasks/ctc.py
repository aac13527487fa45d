"""Speech to text with a CTC head, from raw audio."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qualify import Decision
from qualify.task import Axis, Row
from qualify.tasks._shared.audio import (
    SPEECH,
    extractor_differences,
    known_recording,
    make_audio,
    read_audio,
)
from qualify.tasks._shared.model_limits import audio_frames
from qualify.tasks._shared.scores import ScoresTask

_TIME = ("batch", "time")
_DEFAULT_FRAMES = 500
_SETTINGS = ("sampling_rate", "do_normalize", "padding_value", "return_attention_mask")
_GAINS = {"loud": 1e3, "quiet": 1e-4}


class Ctc(ScoresTask):
    axes = {"batch": (1, 8), "time": Axis(400, 160_000)}
    sample_form = "file"
    gates = ("max_wer", "max_cer")
    row_contents = ("natural", "noise", "silence", "clipped", "click")
    stress_contents = ("constant", *_GAINS)

    def load(self) -> Any:
        model = self._load_model("AutoModelForCTC")
        if not hasattr(self._config, "conv_kernel"):
            raise NotImplementedError(
                "the ctc task is for models that take raw audio; write a custom task"
            )
        self._extractor = self._preprocessor("AutoFeatureExtractor")
        self._tokenizer = self._preprocessor("AutoTokenizer")
        self._frames_in = model._get_feat_extract_output_lengths
        self.inputs = {"input_values": _TIME}
        if self._extractor.return_attention_mask:
            self.inputs["attention_mask"] = _TIME
        else:
            self.implied_inputs = {"attention_mask": "ones, even where a row is padded"}
        self.labels = self._tokenizer.convert_ids_to_tokens(list(range(self._config.vocab_size)))

        least, stride = audio_frames(self._config.to_dict())
        time = Axis(least, _DEFAULT_FRAMES * stride, least=least, shortest_row=least, stride=stride)
        self.axes = self.axes | {"time": time}
        # Group norm spans the padding too, so such a row is not what it would be alone.
        by_layer = getattr(self._config, "feat_extract_norm", "layer") == "layer"
        self.rows_ignore_padding = by_layer and "attention_mask" in self.inputs
        delimiter = getattr(self._tokenizer, "word_delimiter_token", None) or "|"
        greedy = Decision.named("ctc", blank=self._tokenizer.pad_token_id, word_delimiter=delimiter)
        self.outputs = {"logits": self._scores(("batch", "frames"), greedy)}
        return model

    @cached_property
    def _speech(self) -> np.ndarray:
        rate = self._extractor.sampling_rate
        return read_audio(SPEECH, rate, 60 * rate)

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        row = self._row(make_audio(content, sizes["time"], self._speech, rng), self._extractor)
        # After the processor, whose normalisation would undo these.
        row["input_values"] *= _GAINS.get(content, 1)
        if content == "constant":
            row["input_values"][:] = 0.5
        return row

    def encode(self, sample: Any) -> Row:
        time = Axis.of(self.axes["time"])
        wave = read_audio(sample, self._extractor.sampling_rate, time.high)
        if len(wave) > time.high:
            self.truncated_samples += 1
        wave = np.pad(wave[: time.high], (0, max(0, time.least - len(wave))))
        return self._row(wave, self._extractor)

    def _row(self, wave: np.ndarray, extractor: Any) -> Row:
        values = extractor(wave, sampling_rate=extractor.sampling_rate)["input_values"][0]
        row = {"input_values": np.array(values, np.float32)}
        if "attention_mask" in self.inputs:
            row["attention_mask"] = np.ones(len(wave), np.int64)
        return row

    def implied_input(self, name: str, inputs: Row) -> np.ndarray:
        return np.ones(inputs["input_values"].shape, np.int64)

    def samples(self) -> list[Any]:
        half = len(self._speech) // 2
        return [self._speech, self._speech[:half], self._speech[half:]]

    def preprocessing(self) -> dict[str, Any]:
        extractor = self._extractor
        normalised = "(x - mean) / sqrt(variance + 1e-7), over each recording alone"
        return {
            "sample_rate": extractor.sampling_rate,
            "channels": 1,
            "range": [-1, 1],
            "normalise": normalised if extractor.do_normalize else None,
            "longest_recording_samples": Axis.of(self.axes["time"]).high,
            "padding_side": "right",
            "padding_value": 0,
        }

    def known_input(self) -> tuple[str, bytes, Any]:
        rate = self._extractor.sampling_rate
        return known_recording(self._speech[: min(2 * rate, Axis.of(self.axes["time"]).high)], rate)

    def sizes_of_output_axes(self, sizes: dict[str, int]) -> dict[str, int]:
        return {"frames": int(self._frames_in(sizes["time"]))}

    def save_processor(self, folder: Path) -> None:
        super().save_processor(folder)
        self._extractor.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    def processor_differences(self, folder: Path) -> list[str]:
        problems = []
        if any(folder.glob("*processor_config.json")):
            saved = self._pretrained("AutoFeatureExtractor", folder)
            problems += extractor_differences(saved, self._extractor, _SETTINGS)
        if (folder / "vocab.json").is_file():
            saved = self._pretrained("AutoTokenizer", folder, config=self._config)
            if saved.convert_ids_to_tokens(list(range(len(self.labels)))) != self.labels:
                problems.append("its vocab.json decodes ids differently from the checkpoint's")
        return problems
