"""The base of the tasks that read pictures, through the checkpoint's image processor."""

import inspect
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qualify.task import Axis, Row
from qualify.tasks._shared.images import make_picture, read_picture
from qualify.tasks._shared.pretrained import PretrainedTask

PICTURE_OPTIONS: Mapping[str, Any] = {
    "pixels": Literal["normalised", "uint8", "0-255", "0-1"],
    "channels_last": bool,
    "pixel_mask": bool,
}
_SIDES = ("height", "width")
_WHITE = {"uint8": 255, "0-255": 255, "0-1": 1}
# What cameras and crops give, each also turned upright.
_CAMERAS = ((480, 640), (500, 500), (457, 611), (1080, 1920), (333, 999), (97, 131))


class PictureTask(PretrainedTask):
    """Feeds pictures as the processor makes them, or in the form that the entry's options give."""

    inputs = {"pixel_values": ("batch",)}
    axes = {"batch": (1, 8)} | dict.fromkeys(_SIDES, Axis(1, 1))  # The processor sets the sides.
    option_types = PICTURE_OPTIONS
    sample_form = "file"
    row_contents = ("natural", "noise", "black", "white")

    def _read_processor(self, model: Any) -> None:
        """Set the inputs and axes. Sides have a range if the processor or the entry gives one."""
        self._processor = self._preprocessor("AutoImageProcessor")
        self._mode = "L" if getattr(self._config, "num_channels", 3) == 1 else "RGB"
        # The value of white in the file's input, or 0 if that input is normalised.
        self._white = _WHITE.get(self.options.get("pixels", ""), 0)
        self._channels_last = self.options.get("channels_last", False)
        cameras = [size for camera in _CAMERAS for size in (camera, camera[::-1])]
        sizes = [self._pixels(np.zeros((*size, 3), np.uint8)).shape[1:] for size in cameras]
        self._yielded = {
            name: Axis(min(along), max(along), math.gcd(*(n - along[0] for n in along)) or 1)
            for name, along in zip(_SIDES, zip(*sizes))
        }
        self.axes = self.axes | self._yielded
        self._ranged = len(set(sizes)) > 1 or bool({*self.written_axes} & {*_SIDES})
        sides = _SIDES if self._ranged else ()
        if self._ranged:
            layout = (*sides, None) if self._channels_last else (None, *sides)
            self.inputs = {"pixel_values": ("batch", *layout)}
        takes_mask = "pixel_mask" in inspect.signature(model.forward).parameters
        if takes_mask and self.options.get("pixel_mask", True):
            self.inputs = self.inputs | {"pixel_mask": ("batch", *sides)}

    def _pixels(self, sample: Any, processor: Any = None) -> np.ndarray:
        """What the processor makes of a picture, as [channels, height, width]."""
        return self._processed(sample, processor)[0]

    def _processed(self, sample: Any, processor: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The pixels, and a mask that is 0 where the processor says that it padded them."""
        made = (processor or self._processor)(read_picture(sample, self._mode), return_tensors="pt")
        pixels = made["pixel_values"][0].float().numpy()
        mask = made["pixel_mask"][0].numpy() if "pixel_mask" in made else None
        return pixels, np.ones(pixels.shape[1:]) if mask is None else mask

    @cached_property
    def _normalisation(self) -> tuple[np.ndarray, np.ndarray]:
        """What the processor makes of black, and how much it adds for white, in each channel."""
        plain = (np.full((240, 320, 3), level, np.uint8) for level in (0, 255))
        black, white = map(self._pixels, plain)
        # Padding is the same for both, so it is not among the pixels that differ.
        shown = np.argwhere((black != white).any(axis=0))
        row, column = np.median(shown, axis=0).astype(int)
        black, white = (pixels[:, row, column, None, None] for pixels in (black, white))
        return black, white - black

    def _as_taken(self, pixels: np.ndarray, white: int) -> np.ndarray:
        """Normalised pixels, in the form that the file takes."""
        if white:
            black, span = self._normalisation
            pixels = ((pixels - black) / span * 255).round().clip(0, 255) / (255 / white)
        return np.moveaxis(pixels, -3, -1) if self._channels_last else pixels

    def _row(self, pixels: np.ndarray, mask: np.ndarray) -> Row:
        kind = np.uint8 if self.options.get("pixels", "") == "uint8" else np.float32
        row = {"pixel_values": self._as_taken(pixels, self._white).astype(kind)}
        return row | {"pixel_mask": mask.astype(np.int64)}

    def _model_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The inputs as the model takes them. It undoes `_as_taken`, and is exported with it."""
        pixels = inputs["pixel_values"]
        pixels = pixels.float() if self._white else pixels  # TensorRT cannot transpose UINT8.
        pixels = pixels.permute(0, 3, 1, 2) if self._channels_last else pixels
        if self._white:
            black, span = map(pixels.new_tensor, self._normalisation)
            pixels = pixels * (span / self._white) + black
        return inputs | {"pixel_values": pixels}

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        return super().forward(model, self._model_inputs(inputs))

    def inputs_under_options(self, inputs: Row) -> Iterable[tuple[dict[str, Any], Row]]:
        import torch

        if inputs["pixel_values"].dtype != np.uint8:
            given = {"pixel_values": torch.from_numpy(inputs["pixel_values"])}
            pixels = self._model_inputs(given)["pixel_values"].numpy()
            for form in ("normalised", "0-255", "0-1"):
                taken = self._as_taken(pixels, _WHITE.get(form, 0))
                yield {"pixels": form}, {"pixel_values": taken.astype(np.float32)}

    def generate(self, sizes: dict[str, int], content: str, rng: np.random.Generator) -> Row:
        if not sizes:
            return self.encode(make_picture(content, 240, 320, rng))
        black, span = self._normalisation
        picture = make_picture(content, sizes["height"], sizes["width"], rng)
        pixels = np.moveaxis(picture, -1, 0)[: len(black)] / 255 * span + black
        return self._row(pixels, np.ones(pixels.shape[1:]))

    def encode(self, sample: Any) -> Row:
        pixels, mask = self._processed(sample)
        if self._ranged:
            sides = [Axis.of(self.axes[name]) for name in _SIDES]
            share = min(1, *(axis.high / size for axis, size in zip(sides, pixels.shape[1:])))
            if share < 1:
                self.truncated_samples += 1
            fitted = [
                axis.nearest(int(size * share)) for axis, size in zip(sides, pixels.shape[1:])
            ]
            pixels = _resized(pixels, fitted)
            mask = _resized(mask[None].astype(np.float32), fitted)[0] > 0.5
        return self._row(pixels, mask)

    def samples(self) -> list[Any]:
        rng = np.random.default_rng(0)
        sizes = [(240, 320), (320, 240), (240, 240), (180, 320)] if self._ranged else [(240, 320)]
        return [make_picture("natural", *sizes[at % len(sizes)], rng) for at in range(16)]

    def preprocessing(self) -> dict[str, Any]:
        from PIL import Image

        settings = json.loads(self._processor.to_json_string())
        settings |= settings.get("data_config", {})  # timm's.
        found: dict[str, Any] = {"channel_order": "grey" if self._mode == "L" else "RGB"}
        if settings.get("do_flip_channel_order"):
            found["channel_order"] = "BGR"
        method = settings.get("resample", settings.get("interpolation", 2))
        method = Image.Resampling(method).name.lower() if isinstance(method, int) else method
        found |= _geometry(settings) | {"resample": f"{method}, antialiased"} | self._levels()
        if settings.get("do_pad") and isinstance(canvas := settings.get("pad_size"), dict):
            # A strip leaves the last pixel to the padding.
            strip = self._as_taken(self._pixels(np.zeros((40, 640, 3), np.uint8)), self._white)
            value = strip[-1, -1] if self._channels_last else strip[:, -1, -1]
            sides = {side: canvas[side] for side in _SIDES}
            found["pad_right_and_below_to"] = sides | {"value": value.tolist()}
        return found | {"channels_last": self._channels_last}

    def _levels(self) -> dict[str, Any]:
        """The scale, mean and deviation. They are measured, since each processor names its own."""
        black, span = (side.ravel().astype(float) for side in self._normalisation)
        mean, deviation = ((-black / span).round(6) + 0.0).tolist(), (1 / span).round(6).tolist()
        if self._white:
            mean, deviation = [0.0] * len(mean), [1.0] * len(mean)
        formula = "(pixel x scale - mean) / deviation, for pixels from 0 to 255"
        return {
            "scale": (self._white or 1) / 255,
            "mean": mean,
            "deviation": deviation,
            "formula": formula,
        }

    def known_input(self) -> tuple[str, bytes, Any]:
        from PIL import Image

        picture, stream = self.samples()[0], io.BytesIO()
        Image.fromarray(picture).save(stream, "png")
        return "input.png", stream.getvalue(), picture

    def save_processor(self, folder: Path) -> None:
        super().save_processor(folder)
        self._processor.save_pretrained(folder)

    def processor_differences(self, folder: Path) -> list[str]:
        if not any(folder.glob("*processor_config.json")):
            return []
        saved = self._pretrained("AutoImageProcessor", folder)
        for picture in self.samples()[:2]:
            wanted, got = self._pixels(picture), self._pixels(picture, saved)
            if wanted.shape != got.shape:
                ours = f"the checkpoint's makes {list(wanted.shape)}"
                return [f"it makes {list(got.shape)} pixels; {ours}"]
            if (error := np.abs(wanted - got).max()) > 1e-5:
                return [f"its pixel values differ by up to {error:.3g}"]
        return []

    def processor_caveats(self, folder: Path) -> list[str]:
        return list(self._caveats())

    def _caveats(self) -> Iterator[str]:
        for name, yielded in self._yielded.items():
            if self._ranged and not set(yielded.sizes) <= set(Axis.of(self.axes[name]).sizes):
                sizes = " to ".join(map(str, dict.fromkeys((yielded.low, yielded.high))))
                yield f"The processor yields a {name} of {sizes}, which `axes` does not cover."
        if self._white:
            yield (
                f"The graph normalises. Feed it pixels from 0 to {self._white}, resized and with "
                "their channels in order as the processor has them."
            )


def _geometry(settings: Any) -> dict[str, Any]:
    """How the processor with these settings resizes and crops, for interface.json."""

    def given(key: str) -> Any:
        return {name: size for name, size in (settings.get(key) or {}).items() if size}

    resize = given("size") if settings.get("do_resize", True) else None
    crop = given("crop_size") if settings.get("do_center_crop") else None
    side = (
        settings["input_size"][-1]
        if "input_size" in settings
        else (resize or {}).get("shortest_edge")
    )
    # timm and ConvNeXt resize past the final size, and then crop. ConvNeXt warps from 384 on.
    if side and settings.get("crop_pct"):
        square = {"height": side, "width": side}
        warps = side >= 384 and "input_size" not in settings
        resize = square if warps else {"shortest_edge": int(side / settings["crop_pct"])}
        crop = None if warps else square
    return {"resize": resize, "centre_crop": crop}


def _resized(pixels: np.ndarray, sides: list[int]) -> np.ndarray:
    from PIL import Image

    size = sides[1], sides[0]
    return np.stack(
        [np.asarray(Image.fromarray(p).resize(size, Image.Resampling.BILINEAR)) for p in pixels]
    )
