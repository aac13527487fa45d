"""How an engine is built, said once for trtexec, the native builder and onnxruntime.

It follows the sources and documents of all three. None of it has run on hardware.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict, List

from .runner import RuntimeFault

Profile = Dict[str, Dict[str, List[int]]]  # Input -> bound -> dimensions.
BOUNDS = ("min", "opt", "max")
TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
FIND_TRTEXEC = 'PATH="$PATH:/usr/src/tensorrt/bin"'  # JetPack keeps it off the path.


def release(version: str) -> tuple[int, ...]:
    """The major and minor number of a TensorRT version. An unknown one is read as 10."""
    numbers = re.findall(r"\d+", version) or ["10"]
    return tuple(map(int, [*numbers, "0"][:2]))


@dataclass(frozen=True)
class Flags:
    """What one version of TensorRT is told."""

    tf32: bool
    strongly_typed: bool = False
    fp16: bool = False
    int8: bool = False
    obey: bool = False
    pinned: tuple[str, ...] = ()  # Layers that must compute and write FP32.


@dataclass(frozen=True)
class Build:
    profile: Profile = field(default_factory=dict)  # Dynamic inputs only.
    engine: str = "typed"  # "typed" keeps the file's types; "fp16" is an FP32 file under --fp16.
    has_half: bool = False
    has_int8: bool = False
    # Nodes whose every output is FP32: trtexec would force any other output to FP32 too.
    full_nodes: list[str] = field(default_factory=list)
    tf32: bool = False
    part: str = "model"
    fixed_inputs: Profile = field(default_factory=dict)  # Those that `profile` leaves out.

    def flags(self, version: str) -> Flags:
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
        """A shell command. If trtexec cannot be told everything, it ends in a comment."""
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
        pins = [f"{name}:fp32" for name in flags.pinned if can_pin and _fits_a_list(name)]
        if pins:
            words += [f"--layer{kind}={','.join(pins)}" for kind in ("Precisions", "OutputTypes")]
        command = f"{FIND_TRTEXEC} {shlex.join(words)}"
        if not all(map(_fits_a_list, self.profile)):
            return f"{command}  # trtexec cannot read an input name with a comma or a quote."
        if len(pins) < len(flags.pinned):
            missed = f"{len(flags.pinned) - len(pins)} of the {len(flags.pinned)}"
            return f"{command}  # trtexec cannot pin {missed} FP32 layers, which may run in FP16."
        return command

    def provider_options(self, version: str, engine_cache: Path) -> dict[str, Any]:
        """For onnxruntime's TensorRT provider. One unknown option would make it drop them all."""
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
        """Variables to set before the provider loads, since it has no option for TF32."""
        return {} if self.tf32 else {TF32_OVERRIDE: "0"}

    def provider_caveat(self, version: str) -> str:
        """One sentence on what the provider cannot be told, or nothing."""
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
        return ",".join(
            f"{name}:{'x'.join(map(str, bounds[bound]))}" for name, bounds in self.profile.items()
        )


def _fits_a_list(name: str) -> bool:
    """trtexec splits at commas, drops quotes and reads * as every layer. It has no escape."""
    return name not in ("", "*") and not re.search("[,']", name)
