"""Makes a model's inputs from the `preprocessing` of interface.json, and from nothing else.

It stands for the program on the device, so it uses neither transformers nor any task.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from qualify.portable.arrays import Arrays

Recipe = dict[str, Any]


def follow(recipe: Recipe, bundle: Path, given: Path) -> Arrays:
    """One row of each input, from a text, a picture or a recording."""
    if "tokenizer" in recipe:
        return _text(recipe, bundle, given)
    if "channel_order" in recipe:
        return _picture(recipe, given)
    return _recording(recipe, bundle, given)


def _text(recipe: Recipe, bundle: Path, given: Path) -> Arrays:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_buffer((bundle / recipe["tokenizer"]).read_bytes())
    tokenizer.no_padding()
    tokenizer.enable_truncation(recipe["longest_text_tokens"], direction=recipe["truncation_side"])
    content = given.read_text(encoding="utf-8")
    first, *second = json.loads(content) if given.suffix == ".json" else [content]
    texts = [recipe.get("text_before", "") + first, *second]
    found = tokenizer.encode(
        *(text.lower() if recipe.get("lower_case") else text for text in texts)
    )
    return {
        "input_ids": np.array(found.ids),
        "attention_mask": np.array(found.attention_mask),
        "token_type_ids": np.array(found.type_ids),
    }


def _picture(recipe: Recipe, given: Path) -> Arrays:
    from PIL import Image

    with Image.open(given) as file:
        picture = file.convert("L" if recipe["channel_order"] == "grey" else "RGB")
    if box := recipe.get("letterbox"):
        picture = Image.fromarray(_letterboxed(np.atleast_3d(np.asarray(picture)), box).squeeze())
    if recipe.get("resize"):
        method = Image.Resampling[recipe["resample"].partition(",")[0].upper()]
        picture = picture.resize(_resized(recipe["resize"], *picture.size), method)
    if crop := recipe.get("centre_crop"):
        margins = (picture.width - crop["width"]) / 2, (picture.height - crop["height"]) / 2
        rounded: Callable[[float], int] = round if "crop_margin" in recipe else math.floor
        left, top = map(rounded, margins)
        picture = picture.crop((left, top, left + crop["width"], top + crop["height"]))
    pixels = np.atleast_3d(np.asarray(picture))
    pixels = pixels[..., ::-1] if recipe["channel_order"] == "BGR" else pixels
    pixels = (pixels * recipe["scale"] - recipe["mean"]) / recipe["deviation"]
    mask = np.ones(pixels.shape[:2])
    if pad := recipe.get("pad_right_and_below_to"):
        more = (0, pad["height"] - picture.height), (0, pad["width"] - picture.width)
        mask = np.pad(mask, more)
        pixels = np.where(mask[..., None], np.pad(pixels, (*more, (0, 0))), pad["value"])
    pixels = pixels if recipe["channels_last"] else np.moveaxis(pixels, -1, 0)
    return {recipe.get("input", "pixel_values"): pixels, "pixel_mask": mask}


def _letterboxed(pixels: np.ndarray, box: dict[str, int]) -> np.ndarray:
    """The pixels scaled to fit the box with a plain bilinear filter, and padded on both sides."""
    scale = min(box["height"] / pixels.shape[0], box["width"] / pixels.shape[1])
    padding = []
    for axis, whole in enumerate((box["height"], box["width"])):
        before = pixels.shape[axis]
        after = max(round(before * scale), 1)
        places = ((np.arange(after) + 0.5) * before / after - 0.5).clip(0, before - 1)
        lower, upper = (pixels.take(side(places).astype(int), axis) for side in (np.floor, np.ceil))
        shares = (places % 1).reshape(-1, *[1] * (2 - axis))
        pixels = lower * (1 - shares) + upper * shares
        padding.append(((whole - after) // 2, (whole - after + 1) // 2))
    return np.pad(pixels.round(), (*padding, (0, 0)), constant_values=box["fill"]).astype(np.uint8)


def _resized(rule: dict[str, int], width: int, height: int) -> tuple[int, int]:
    """The width and height that a `resize` rule gives. A side that follows is rounded down."""
    if "width" in rule:
        return rule["width"], rule["height"]
    if "max_width" in rule:
        scale = min(rule["max_width"] / width, rule["max_height"] / height)
        return int(width * scale), int(height * scale)
    short, long = sorted((width, height))
    sides = rule["shortest_edge"], int(rule["shortest_edge"] * long / short)
    if (longest := rule.get("longest_edge")) and rule["shortest_edge"] * long / short > longest:
        sides = round(longest * short / long), longest
    return sides if width <= height else sides[::-1]


def _recording(recipe: Recipe, bundle: Path, given: Path) -> Arrays:
    import soundfile

    wave, rate = soundfile.read(given)
    if rate != recipe["sample_rate"]:
        raise ValueError(f"the recording has {rate} samples a second")
    if "mel_filters" in recipe:
        return {"input_features": _log_mel(recipe, bundle, wave)}
    wave = wave[: recipe["longest_recording_samples"]]
    if recipe["normalise"]:
        wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
    return {"input_values": wave, "attention_mask": np.ones(len(wave))}


def _log_mel(recipe: Recipe, bundle: Path, wave: np.ndarray) -> np.ndarray:
    """Whisper's features of a waveform, as [bands, frames]."""

    def table(key: str) -> np.ndarray:
        stored = recipe[key]
        return np.fromfile(bundle / stored["file"], stored["dtype"]).reshape(stored["shape"])

    length, size = recipe["pad_or_cut_to_samples"], recipe["fft_size"]
    wave = np.pad(wave[:length], (0, max(length - len(wave), 0)))
    wave = np.pad(wave, recipe["reflect_at_each_end"], "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(wave, size)[:: recipe["hop"]]
    power = np.abs(np.fft.rfft(frames[: recipe["frames"]] * table("window"))) ** 2
    bands = np.log10(np.maximum(table("mel_filters") @ power.T, recipe["least_mel_power"]))
    return (np.maximum(bands, bands.max() - 8) + 4) / 4
