"""Reads and makes mono waveforms."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from qualify.tasks._shared.pretrained import DATA

SPEECH = DATA / "synthetic-speech.flac"  # Made with espeak-ng.


def read_audio(sample: Any, rate: int, most: int) -> np.ndarray:
    """A mono waveform at `rate`, from a file, an array at that rate, or (array, its rate).

    Of a file, only a little more than `most` samples is read.
    """
    import soundfile
    import soxr

    source_rate = rate
    if isinstance(sample, str | Path):
        with open(sample, "rb") as stream, soundfile.SoundFile(stream) as file:
            source_rate = file.samplerate
            wave = file.read((most // rate + 2) * source_rate, dtype="float32")
    elif isinstance(sample, list | tuple) and len(sample) == 2 and np.ndim(sample[0]):
        wave, source_rate = np.asarray(sample[0]), sample[1]
    else:
        wave = np.asarray(sample)
    if wave.dtype.kind == "i" and wave.itemsize <= 4:
        wave = wave / -float(np.iinfo(wave.dtype).min)
    if not wave.size or not np.isfinite(wave).all():
        raise ValueError("it is empty, or holds NaN or inf")
    if wave.ndim == 2:
        wave = wave.mean(axis=int(np.argmin(wave.shape)))
    wave = wave.astype(np.float32)
    return wave if source_rate == rate else soxr.resample(wave, source_rate, rate)


def check_audio(path: Path) -> None:
    """Raises if `read_audio` could not open it."""
    import soundfile

    if not soundfile.info(str(path)).frames:
        raise ValueError("it is empty")


def known_recording(wave: np.ndarray, rate: int) -> tuple[str, bytes, Any]:
    """The waveform as `Task.known_input` returns it: a name, a WAV file's bytes, and a sample."""
    import soundfile

    samples, stream = (wave.clip(-1, 1) * 32767).astype(np.int16), io.BytesIO()
    soundfile.write(stream, samples, rate, "PCM_16", format="WAV")
    return "input.wav", stream.getvalue(), samples


def extractor_differences(saved: Any, own: Any, keys: tuple[str, ...]) -> list[str]:
    """Where a saved feature extractor departs from the checkpoint's."""
    each = ((key, getattr(saved, key, None), getattr(own, key, None)) for key in keys)
    return [
        f"its {key} is {theirs!r}; the checkpoint's is {ours!r}"
        for key, theirs, ours in each
        if theirs != ours
    ]


def make_audio(
    content: str, length: int, speech: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A waveform of "noise", "silence", a "click", or `speech`, which may be "clipped"."""
    wave = np.resize(np.roll(speech, -rng.integers(len(speech))), length)
    if content == "noise":
        wave = rng.normal(0, 0.1, length)
    elif content == "clipped":
        wave = np.clip(wave * 30, -1, 1)
    elif content in ("silence", "click"):
        wave = np.zeros(length)
        wave[rng.integers(length)] = content == "click"
    else:  # A microphone's noise, since synthetic pauses are exactly zero.
        wave = wave + rng.normal(0, 1e-3, length)
    return wave.astype(np.float32)
