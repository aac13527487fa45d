"""The two ways of getting a runner on the device, each with its own checks."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator

from ..files import write_atomic
from ..jetson import identify
from ..junit import Check
from ..runners import tensorrt
from ..runners.build import TF32_OVERRIDE, release
from ..runners.onnxruntime import OnnxRuntimeRunner, session_options
from ..runners.providers import PROVIDERS, node_shares, provider_list
from ..runners.runner import RuntimeFault
from .apart import run_apart
from .plan import ReplayPlan
from .report import CANDIDATE, DeviceReport


@dataclass
class Job:
    bundle: Path
    plan: ReplayPlan
    report: DeviceReport  # The checks add their facts to it.
    engine: Path | None  # One that the user built.
    scratch: Path
    progress: Callable[[str], None]


def check(name: str, problem: str = "", seconds: float = 0.0) -> Check:
    return Check("replay", name, "failure" if problem else "passed", problem, seconds)


class Native:
    """TensorRT itself. The engine is saved, because it is the thing that is signed."""

    def __init__(self, job: Job) -> None:
        self._job, report = job, job.report
        report["runtime"] = "tensorrt"
        version = report["versions"]["tensorrt"] = tensorrt.installed_version()
        if job.plan.tensorrt and release(version) != release(job.plan.tensorrt):
            report["caveats"].append(
                f"TensorRT is {version} here, and {job.plan.tensorrt} in the target."
            )
        if (override := os.environ.get(TF32_OVERRIDE)) is not None:
            report["caveats"].append(
                f"{TF32_OVERRIDE} is {override} here. TensorRT may refuse to start the engine "
                "where that variable differs or is not set."
            )
        saved = job.bundle / "device" / CANDIDATE
        if job.engine:
            write_atomic(saved, job.engine.read_bytes())
        else:
            build, model = job.plan.build(report["tf32"]), job.bundle / "model/model.onnx"
            report["trtexec"] = build.trtexec(version)
            # The builder takes most of the memory that it finds, and none of that is the engine's.
            run_apart(
                "TensorRT's builder",
                lambda: write_atomic(saved, tensorrt.build_engine(model, build, job.progress)),
            )
        engine = saved.read_bytes()
        self.runner = tensorrt.TensorRTRunner(engine)
        report["engine"] = {
            "sha256": hashlib.sha256(engine).hexdigest(),
            "bytes": len(engine),
            "tensorrt": version,
            "built_here": not job.engine,
        }

    def after_load(self) -> Check:
        plan, runner = self._job.plan, self.runner
        problems = [
            *(
                f"The engine has no output {n}."
                for n in plan.binding.outputs.values()
                if n not in runner.outputs
            ),
            *runner.uncovered({**plan.fixed_inputs, **plan.profile}),
        ]
        advice = (
            [f"Build it with: {plan.build().trtexec(tensorrt.installed_version())}"]
            if problems
            else []
        )
        return check("engine_covers_axes", " ".join([*problems, *advice]))

    def after_first_run(self) -> Iterator[Check]:
        return iter(())

    after_last_run = after_first_run


class OnnxRuntime:
    def __init__(self, job: Job) -> None:
        self._job, report = job, job.report
        self._provider, build = report["provider"], job.plan.build(report["tf32"])
        os.environ.update(build.provider_environment())
        import onnxruntime as ort

        report["trtexec"] = build.trtexec(job.plan.tensorrt)
        report["runtime"], report["versions"]["onnxruntime"] = "onnxruntime", ort.__version__
        engines, on_tensorrt = self._engine_cache(ort.__version__), self._provider == "tensorrt"
        if on_tensorrt:
            engines.mkdir(parents=True, exist_ok=True)
            report["caveats"] += filter(None, [build.provider_caveat(job.plan.tensorrt)])
        # The optimiser would fuse Q/DQ pairs into operators that TensorRT lacks.
        options = session_options(optimise=not (on_tensorrt and build.has_int8))
        options.enable_profiling = True
        options.profile_file_prefix = str(job.scratch / "profile")
        providers = provider_list(
            self._provider, build, engines, ort.__version__, job.plan.tensorrt
        )
        report["provider_options"] = providers
        try:
            self.runner = OnnxRuntimeRunner(job.bundle / "model/model.onnx", options, providers)
        except RuntimeFault as fault:
            raise RuntimeFault(f"onnxruntime cannot load the file: {fault}") from None

    def _engine_cache(self, runtime: str) -> Path:
        """An engine is good for one file, build, runtime and board."""
        job = self._job
        files, build = job.report["files"], job.plan.build(job.report["tf32"])
        weights = sorted(digest for name, digest in files.items() if name.startswith("model/"))
        rest = json.dumps([weights, repr(build), runtime, identify()])
        key = f"{files['model/model.onnx']}-{hashlib.sha256(rest.encode()).hexdigest()[:12]}"
        return job.bundle / "device" / "engines" / key

    def _still_on_its_provider(self, name: str) -> Check:
        active = self._job.report["providers"] = self.runner.session.get_providers()
        wanted = PROVIDERS[self._provider]
        advice = "Install the onnxruntime-gpu wheel built for this JetPack, or choose --provider."
        if self._provider == "tensorrt" and not _installed("tensorrt"):
            advice += " This Python has no tensorrt module either: use JetPack's own python3."
        problem = f"{wanted} was asked for, but onnxruntime fell back to {active[0]}. {advice}"
        return check(name, "" if active[0] == wanted else problem)

    def after_load(self) -> Check:
        return self._still_on_its_provider("provider_after_load")

    def after_first_run(self) -> Iterator[Check]:
        profile, name = Path(self.runner.session.end_profiling()), PROVIDERS[self._provider]
        shares = self._job.report["node_shares"] = node_shares(profile)
        problem = f"{name} is registered but took no node; they ran on {', '.join(shares)}"
        yield check("node_placement", "" if name in shares else problem)

    def after_last_run(self) -> Iterator[Check]:
        yield self._still_on_its_provider("provider_after_last_run")


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def open_backend(job: Job) -> Native | OnnxRuntime:
    """Unless one was chosen: onnxruntime where it can serve the provider, and else TensorRT."""
    chosen = job.report.get("runtime")
    if chosen == "tensorrt" or not (chosen or _installed("onnxruntime")):
        return Native(job)
    is_only_way = chosen or not _installed("tensorrt")
    if job.report["provider"] == "tensorrt":
        # The trial leaves its engine in the cache, so that the load which is measured builds none.
        try:
            run_apart("onnxruntime", lambda: _try_tensorrt_provider(job))
        except RuntimeFault as fault:
            if not is_only_way:
                job.progress(f"Using TensorRT itself: {fault}")
                return Native(job)
    return OnnxRuntime(job)


def _try_tensorrt_provider(job: Job) -> None:
    """Run it apart: some releases abort at import, and the trial sets variables."""
    import onnxruntime as ort

    if PROVIDERS["tensorrt"] not in ort.get_available_providers():
        raise RuntimeFault(f"onnxruntime {ort.__version__} has no TensorRT provider.")
    if problem := OnnxRuntime(job).after_load().message:
        raise RuntimeFault(problem)
