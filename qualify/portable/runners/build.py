"""Says how a TensorRT engine is built from an ONNX file, so that it keeps the file's precision.

There are three ways to build one: the trtexec command, TensorRT's Python API, and onnxruntime's
TensorRT provider. A `Build` holds the facts once, and puts them in the terms of each.

From TensorRT 10, a *strongly typed* network computes in the file's own types. TensorRT 8 has only
flags that allow FP16 or INT8 anywhere, so the layers that must stay in FP32 are *pinned* by name.

This follows the sources and documents of all three. None of it has run on hardware.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict, List

from .runner import RuntimeFault

# An optimisation profile: for each input, its shape at each of BOUNDS.
Profile = Dict[str, Dict[str, List[int]]]
BOUNDS = ("min", "opt", "max")
TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
FIND_TRTEXEC = 'PATH="$PATH:/usr/src/tensorrt/bin"'  # JetPack keeps it off the path.


def release(version: str) -> tuple[int, ...]:
    """Return a version's major and minor number. One without digits is read as TensorRT 10.0."""
    numbers = [int(digits) for digits in re.findall(r"\d+", version)]
    major = numbers[0] if numbers else 10
    minor = numbers[1] if len(numbers) > 1 else 0
    return major, minor


@dataclass(frozen=True)
class Flags:
    """The builder's flags for one build on one version of TensorRT."""

    tf32: bool
    strongly_typed: bool = False
    fp16: bool = False
    int8: bool = False
    obey: bool = False  # OBEY_PRECISION_CONSTRAINTS, without which a pin is only a hint.
    pinned: tuple[str, ...] = ()  # Layers that must compute and write FP32.


@dataclass(frozen=True)
class Build:
    """What is needed to build the engine of one ONNX file. A `version` is always TensorRT's."""

    profile: Profile = field(default_factory=dict)  # Dynamic inputs only.
    engine: str = "typed"  # "typed" keeps the file's types; "fp16" is an FP32 file under --fp16.
    has_half: bool = False  # Whether the file has FP16 tensors.
    has_int8: bool = False  # Whether the file is quantised.
    # Nodes whose every output is FP32: trtexec would force any other output to FP32 too.
    full_nodes: list[str] = field(default_factory=list)
    tf32: bool = False
    part: str = "model"  # The file's name, without ".onnx".
    fixed_inputs: Profile = field(default_factory=dict)  # The inputs that `profile` leaves out.

    def flags(self, version: str) -> Flags:
        """Return the builder's flags. Raise `RuntimeFault` if this version lacks one."""
        major = release(version)[0]
        if self.engine == "fp16":
            if major >= 11:
                raise RuntimeFault(
                    f'engine = "fp16" needs the --fp16 flag, which TensorRT {version} does not '
                    'have. Sign off an FP16 file instead: precision = "fp16", engine = "typed".'
                )
            return Flags(self.tf32, fp16=True, int8=self.has_int8)
        if major >= 10:
            return Flags(self.tf32, strongly_typed=True)
        # 8.x refuses FP16 casts without the flag, and with it may run any layer in FP16.
        half = self.has_half
        pinned = tuple(self.full_nodes) if half else ()
        return Flags(self.tf32, fp16=half, int8=self.has_int8, obey=half, pinned=pinned)

    def trtexec(self, version: str) -> str:
        """Return the shell command. If trtexec cannot be told everything, it ends in a comment."""
        flags = self.flags(version)
        words = ["trtexec", f"--onnx=model/{self.part}.onnx", f"--saveEngine={self.part}.engine"]
        if self.profile:
            words += [f"--{bound}Shapes={self._shapes(bound)}" for bound in BOUNDS]
        options = {
            "--stronglyTyped": flags.strongly_typed,
            "--fp16": flags.fp16,
            "--int8": flags.int8,
            "--noTF32": not flags.tf32,
            "--precisionConstraints=obey": flags.obey,
        }
        words += [option for option, wanted in options.items() if wanted]
        can_pin = release(version) >= (8, 4)
        pins = [f"{name}:fp32" for name in flags.pinned if can_pin and _trtexec_can_read(name)]
        if pins:
            words.append(f"--layerPrecisions={','.join(pins)}")
            words.append(f"--layerOutputTypes={','.join(pins)}")
        command = f"{FIND_TRTEXEC} {shlex.join(words)}"
        if not all(map(_trtexec_can_read, self.profile)):
            return f"{command}  # trtexec cannot read an input name with a comma or a quote."
        if len(pins) < len(flags.pinned):
            missed = f"{len(flags.pinned) - len(pins)} of the {len(flags.pinned)}"
            return f"{command}  # trtexec cannot pin {missed} FP32 layers, which may run in FP16."
        return command

    def provider_options(self, version: str, engine_cache: Path) -> dict[str, Any]:
        """Return the options of onnxruntime's TensorRT provider.

        They are few, since one unknown option would make onnxruntime drop them all.
        """
        flags = self.flags(version)
        options: dict[str, Any] = {
            "trt_fp16_enable": flags.fp16,
            "trt_int8_enable": flags.int8,
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": str(engine_cache),
        }
        if flags.pinned:
            options["trt_layer_norm_fp32_fallback"] = True  # The nearest that it has to a pin.
        if self.profile:
            options.update({f"trt_profile_{bound}_shapes": self._shapes(bound) for bound in BOUNDS})
        return options

    def provider_environment(self) -> dict[str, str]:
        """Return the variables to set before the provider loads, as it has no option for TF32."""
        return {} if self.tf32 else {TF32_OVERRIDE: "0"}

    def provider_caveat(self, version: str) -> str:
        """Return a sentence on what the provider cannot be told, or an empty string."""
        flags = self.flags(version)
        if any(re.search("[,:]", name) for name in self.profile):
            return (
                "onnxruntime cannot read the range of an input with a colon or a comma in its "
                'name, so rename it or use runtime = "tensorrt".'
            )
        if flags.pinned:
            return (
                f"onnxruntime cannot make TensorRT {version} keep the file's FP32 layers in FP32, "
                'so they may run in FP16, which runtime = "tensorrt" prevents.'
            )
        if flags.strongly_typed and (self.has_half or self.has_int8):
            return (
                "onnxruntime has no option for strong typing, so older releases may not keep the "
                'types in the file, as runtime = "tensorrt" does.'
            )
        return ""

    def _shapes(self, bound: str) -> str:
        """Return every dynamic input's shape at one bound, as in "ids:1x8,mask:1x8"."""
        return ",".join(
            f"{name}:{'x'.join(map(str, bounds[bound]))}" for name, bounds in self.profile.items()
        )


def _trtexec_can_read(name: str) -> bool:
    """Return whether a name can stand in one of trtexec's lists.

    trtexec splits at commas, drops quotes and reads * as every layer, and it has no escape.
    """
    return name not in ("", "*") and not re.search("[,']", name)
