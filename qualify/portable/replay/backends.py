"""The two ways of getting a runner on the device, each with its own checks."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator

from ..children import ChildFailure
from ..files import write_atomic
from ..jetson import identify
from ..junit import Check
from ..runners import tensorrt
from ..runners.build import TF32_OVERRIDE, Build, release
from ..runners.onnxruntime import OnnxRuntimeRunner, session_options
from ..runners.providers import PROVIDERS, node_shares, provider_list
from ..runners.runner import RuntimeFault
from ..runners.script import MODEL
from .apart import run_apart
from .plan import ReplayPlan
from .report import DeviceReport, Engine, add_caveat, engine_file


@dataclass
class Job:
    bundle: Path
    folder: Path  # Where the result and its engines go.
    plan: ReplayPlan
    report: DeviceReport  # The checks add their facts to it.
    engine: Path | None  # One that the user built.
    scratch: Path
    progress: Callable[[str], None]

    @property
    def module(self) -> str | None:
        return self.report["machine"]["module_name"]


def check(name: str, problem: str = "", seconds: float = 0.0) -> Check:
    return Check("replay", name, "failure" if problem else "passed", problem, seconds)


class Native:
    """TensorRT itself. The engine is saved, because it is the thing that is signed."""

    def __init__(self, job: Job) -> None:
        self._job, report = job, job.report
        report["runtime"] = "tensorrt"
        version = report["versions"]["tensorrt"] = tensorrt.installed_version()
        if job.plan.tensorrt and release(version) != release(job.plan.tensorrt):
            text = f"TensorRT is {version} here, and {job.plan.tensorrt} in the target."
            add_caveat(report, "other-tensorrt", text)
        if (override := os.environ.get(TF32_OVERRIDE)) is not None:
            add_caveat(
                report,
                "tf32-override",
                f"{TF32_OVERRIDE} is {override} here. TensorRT may refuse to start the engine "
                "where that variable differs or is not set.",
            )
        self._builds = job.plan.builds(report["tf32"])
        if not job.engine:
            report["trtexec"] = job.plan.trtexec(version, report["tf32"])
        # Every build comes first: a process in which CUDA has started cannot fork another.
        saved = {part: self._obtain(build) for part, build in self._builds.items()}
        self.runners, facts = {}, {}
        for part, path in saved.items():
            engine = path.read_bytes()
            runner = self.runners[part] = tensorrt.TensorRTRunner(engine)
            facts[part] = Engine(
                sha256=hashlib.sha256(engine).hexdigest(),
                bytes=len(engine),
                tensorrt=version,
                built_here=not job.engine,
                tensors=runner.tensors(),
                profiles=runner.profiles(),
            )
        report.update({"engine": facts[MODEL]} if MODEL in facts else {"engines": facts})

    def _obtain(self, build: Build) -> Path:
        job, given = self._job, self._job.engine
        saved = job.folder / engine_file(build.part, passed=False)
        if given and given.is_file() and len(self._builds) > 1:
            names = ", ".join(map(engine_file, self._builds))
            raise RuntimeFault(
                f"This model has several parts. Give --engine a folder with {names}."
            )
        if given:
            source = given / engine_file(build.part) if given.is_dir() else given
            write_atomic(saved, source.read_bytes())
        else:
            model = job.bundle / f"model/{build.part}.onnx"
            # The builder takes most of the memory that it finds, and none of that is the engine's.
            run_apart(
                "TensorRT's builder",
                lambda: write_atomic(saved, tensorrt.build_engine(model, build, job.progress)),
            )
        return saved

    def after_load(self) -> Check:
        problems = []
        for part, build in self._builds.items():
            runner, calls = self.runners[part], self._job.plan.script.bindings
            wanted = {
                n
                for b in calls
                if b.part == part
                for n in (*b.outputs.values(), *b.carried.values())
            }
            own = [
                f"The engine has no output {name}." for name in sorted(wanted - {*runner.outputs})
            ]
            own += runner.uncovered({**build.fixed_inputs, **build.profile})
            advice = f"Build it with: {build.trtexec(tensorrt.installed_version())}"
            problems += [*own, advice] if own else []
        return check("engine_covers_axes", " ".join(problems))

    def after_first_run(self) -> Iterator[Check]:
        return iter(())

    after_last_run = after_first_run

    def gpu_bytes(self) -> int:
        return sum(runner.gpu_bytes() for runner in self.runners.values())


class OnnxRuntime:
    def __init__(self, job: Job) -> None:
        self._job, report = job, job.report
        self._provider, builds = report["provider"], job.plan.builds(report["tf32"])
        for build in builds.values():
            os.environ.update(build.provider_environment())
        import onnxruntime as ort

        report["trtexec"] = job.plan.trtexec(job.plan.tensorrt, report["tf32"])
        report["runtime"], report["versions"]["onnxruntime"] = "onnxruntime", ort.__version__
        self.runners = {part: self._open(build, ort.__version__) for part, build in builds.items()}

    def _open(self, build: Build, version: str) -> OnnxRuntimeRunner:
        job, report = self._job, self._job.report
        engines, on_tensorrt = self._engine_cache(build, version), self._provider == "tensorrt"
        if on_tensorrt:
            engines.mkdir(parents=True, exist_ok=True)
            add_caveat(report, "provider-options", build.provider_caveat(job.plan.tensorrt))
        # The optimiser would fuse Q/DQ pairs into operators that TensorRT lacks.
        options = session_options(optimise=not (on_tensorrt and build.has_int8))
        options.enable_profiling = True
        options.profile_file_prefix = str(job.scratch / build.part)
        providers = provider_list(self._provider, build, engines, version, job.plan.tensorrt)
        report["provider_options"] = providers
        try:
            return OnnxRuntimeRunner(job.bundle / f"model/{build.part}.onnx", options, providers)
        except RuntimeFault as fault:
            raise RuntimeFault(f"onnxruntime cannot load {build.part}.onnx: {fault}") from None

    def _engine_cache(self, build: Build, runtime: str) -> Path:
        """An engine is good for one file, build, runtime and board."""
        job, files = self._job, self._job.report["files"]
        weights = sorted(digest for name, digest in files.items() if name.startswith("model/"))
        rest = json.dumps([weights, repr(build), runtime, identify()])
        key = (
            f"{files[f'model/{build.part}.onnx']}-{hashlib.sha256(rest.encode()).hexdigest()[:12]}"
        )
        return job.bundle / "device" / "engines" / key

    def _still_on_its_provider(self, name: str) -> Check:
        wanted = PROVIDERS[self._provider]
        each = (runner.session.get_providers() for runner in self.runners.values())
        active = self._job.report["providers"] = min(each, key=lambda own: own[0] == wanted)
        advice = "Install the onnxruntime-gpu wheel built for this JetPack, or choose --provider."
        if self._provider == "tensorrt" and not _installed("tensorrt"):
            advice += " This Python has no tensorrt module either: use JetPack's own python3."
        problem = f"{wanted} was asked for, but onnxruntime fell back to {active[0]}. {advice}"
        return check(name, "" if active[0] == wanted else problem)

    def after_load(self) -> Check:
        return self._still_on_its_provider("provider_after_load")

    def after_first_run(self) -> Iterator[Check]:
        name, runners = PROVIDERS[self._provider], self.runners.values()
        each = [node_shares(Path(runner.session.end_profiling())) for runner in runners]
        # That of the part which has least of itself on the provider.
        shares = min(each, key=lambda own: own.get(name, {}).get("nodes", 0))
        self._job.report["node_shares"] = shares
        problem = f"{name} is registered but took no node; they ran on {', '.join(shares)}"
        yield check("node_placement", "" if name in shares else problem)

    def after_last_run(self) -> Iterator[Check]:
        yield self._still_on_its_provider("provider_after_last_run")

    def gpu_bytes(self) -> int:
        """onnxruntime does not tell."""
        return 0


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
        except (RuntimeFault, ChildFailure) as fault:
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
