"""Loads a model on the device, either with TensorRT itself or with onnxruntime.

Each backend has `runners`, with one for each *part* (ONNX file) of the model. It also has checks
of its own, which the replay makes after loading, after the first run and after the last.
`open_backend` chooses between the two.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator, Union

from ..children import ChildFailure
from ..files import write_atomic
from ..jetson import identify
from ..junit import Check
from ..logs import log_giving_up
from ..runners import tensorrt
from ..runners.build import TF32_OVERRIDE, Build, release
from ..runners.onnxruntime import OnnxRuntimeRunner, session_options
from ..runners.providers import PROVIDERS, node_shares, provider_list
from ..runners.runner import MachineFault, RuntimeFault
from ..runners.script import MODEL
from .apart import run_apart
from .plan import ReplayPlan
from .report import DeviceReport, Engine, add_caveat, engine_file


@dataclass
class Job:
    """What the checks of one replay work on."""

    bundle: Path
    folder: Path  # Where the result and its engines go.
    plan: ReplayPlan
    report: DeviceReport  # The checks add their facts to it.
    engine: Path | None  # An engine that the user built, or a folder with one for each part.
    scratch: Path
    progress: Callable[[str], None]  # Shows a line to the user.

    @property
    def module(self) -> str | None:
        """The name of this Jetson module, such as "orin-nano-8gb", if it is known."""
        return self.report["machine"]["module_name"]


def check(name: str, problem: str = "", seconds: float = 0.0) -> Check:
    """Return the result of a check, which has failed if there is a `problem`."""
    return Check("replay", name, "failure" if problem else "passed", problem, seconds)


class TensorRTBackend:
    """Runs the model with TensorRT itself. The engines are saved, since they are what is signed."""

    def __init__(self, job: Job) -> None:
        self._job = job
        report = job.report
        report["runtime"] = "tensorrt"
        version = tensorrt.installed_version()
        report["versions"]["tensorrt"] = version
        self._add_caveats(version)
        self._builds = job.plan.builds(report["tf32"])
        if not job.engine:
            report["trtexec"] = job.plan.trtexec(version, report["tf32"])
        # Every build comes first: a process in which CUDA has started cannot fork another.
        engine_files = {part: self._build_or_copy(build) for part, build in self._builds.items()}
        self.runners = {}
        engines = {}
        for part, path in engine_files.items():
            engine = path.read_bytes()
            runner = tensorrt.TensorRTRunner(engine, is_supplied=bool(job.engine))
            self.runners[part] = runner
            engines[part] = Engine(
                sha256=hashlib.sha256(engine).hexdigest(),
                bytes=len(engine),
                tensorrt=version,
                built_here=not job.engine,
                tensors=runner.tensors(),
                profiles=runner.profiles(),
            )
        if MODEL in engines:
            report["engine"] = engines[MODEL]
        else:
            report["engines"] = engines

    def _add_caveats(self, version: str) -> None:
        """Note in the report how this machine may differ from those that the engine ships to."""
        job = self._job
        if job.plan.tensorrt and release(version) != release(job.plan.tensorrt):
            text = f"TensorRT is {version} here, and {job.plan.tensorrt} in the target."
            add_caveat(job.report, "other-tensorrt", text)
        override = os.environ.get(TF32_OVERRIDE)
        if override is not None:
            add_caveat(
                job.report,
                "tf32-override",
                f"{TF32_OVERRIDE} is {override} here. TensorRT may refuse to start the engine "
                "where that variable differs or is not set.",
            )

    def _build_or_copy(self, build: Build) -> Path:
        """Put one part's engine in the result's folder, and return its path there."""
        job = self._job
        supplied = job.engine
        saved = job.folder / engine_file(build.part, passed=False)
        if supplied and supplied.is_file() and len(self._builds) > 1:
            names = ", ".join(map(engine_file, self._builds))
            raise MachineFault(
                f"This model has several parts. Give --engine a folder with {names}."
            )
        if supplied:
            source = supplied / engine_file(build.part) if supplied.is_dir() else supplied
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
        """Check that each engine has the outputs, and takes all the shapes, that were promised."""
        problems = []
        for part, build in self._builds.items():
            runner = self.runners[part]
            missing = sorted(self._needed_outputs(part) - set(runner.outputs))
            part_problems = [f"The engine has no output {name}." for name in missing]
            part_problems += runner.uncovered({**build.fixed_inputs, **build.profile})
            advice = f"Build it with: {build.trtexec(tensorrt.installed_version())}"
            if part_problems:
                problems += [*part_problems, advice]
        return check("engine_covers_axes", " ".join(problems))

    def _needed_outputs(self, part: str) -> set[str]:
        """Return the names of a part's outputs that are compared, or carried to the next call."""
        names: set[str] = set()
        for binding in self._job.plan.script.bindings:
            if binding.part == part:
                names.update(binding.outputs.values(), binding.carried.values())
        return names

    def after_first_run(self) -> Iterator[Check]:
        """Yield no checks, since TensorRT has no other provider to hand nodes to."""
        return iter(())

    def after_last_run(self) -> Iterator[Check]:
        """Yield no checks, since TensorRT has no other provider to fall back on."""
        return iter(())

    def gpu_bytes(self) -> int:
        """Return the GPU memory that all the engines hold."""
        return sum(runner.gpu_bytes() for runner in self.runners.values())


class OnnxRuntimeBackend:
    """Runs the model with onnxruntime, on the execution provider that the report names.

    onnxruntime falls back to a slower provider without an error, and a pass on the CPU says
    nothing of the GPU. So all of this backend's own checks are that it did not.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        report = job.report
        self._provider = report["provider"]
        builds = job.plan.builds(report["tf32"])
        for build in builds.values():
            os.environ.update(build.provider_environment())
        import onnxruntime as ort

        report["trtexec"] = job.plan.trtexec(job.plan.tensorrt, report["tf32"])
        report["runtime"] = "onnxruntime"
        report["versions"]["onnxruntime"] = ort.__version__
        self.runners = {part: self._open(build, ort.__version__) for part, build in builds.items()}

    def _open(self, build: Build, ort_version: str) -> OnnxRuntimeRunner:
        """Return a runner for one part, with profiling on so that its nodes can be counted."""
        job = self._job
        cache = self._engine_cache(build, ort_version)
        on_tensorrt = self._provider == "tensorrt"
        if on_tensorrt:
            cache.mkdir(parents=True, exist_ok=True)
            add_caveat(job.report, "provider-options", build.provider_caveat(job.plan.tensorrt))
        # The optimiser would fuse Q/DQ pairs into operators that TensorRT lacks.
        options = session_options(optimise=not (on_tensorrt and build.has_int8))
        options.enable_profiling = True
        options.profile_file_prefix = str(job.scratch / build.part)
        providers = provider_list(self._provider, build, cache, ort_version, job.plan.tensorrt)
        job.report["provider_options"] = providers
        try:
            return OnnxRuntimeRunner(job.bundle / f"model/{build.part}.onnx", options, providers)
        except RuntimeFault as fault:
            raise RuntimeFault(f"onnxruntime cannot load {build.part}.onnx: {fault}") from None

    def _engine_cache(self, build: Build, ort_version: str) -> Path:
        """Return the folder for a cached engine, which suits one file, build, runtime and board."""
        files = self._job.report["files"]
        model_hashes = sorted(digest for name, digest in files.items() if name.startswith("model/"))
        setting = json.dumps([model_hashes, repr(build), ort_version, identify()])
        setting_hash = hashlib.sha256(setting.encode()).hexdigest()[:12]
        file_hash = files[f"model/{build.part}.onnx"]
        return self._job.bundle / "device" / "engines" / f"{file_hash}-{setting_hash}"

    def after_load(self) -> Check:
        """Check that every session has started on the provider."""
        return self._check_provider("provider_after_load")

    def after_first_run(self) -> Iterator[Check]:
        """End the profiling, and yield a check that the provider ran some nodes of every part."""
        provider = PROVIDERS[self._provider]
        by_part = [
            node_shares(Path(runner.session.end_profiling())) for runner in self.runners.values()
        ]
        # The report has the shares of the part that has least of itself on the provider.
        shares = min(by_part, key=lambda part: part.get(provider, {}).get("nodes", 0))
        self._job.report["node_shares"] = shares
        problem = ""
        if provider not in shares:
            problem = f"{provider} is registered but took no node; they ran on {', '.join(shares)}"
        yield check("node_placement", problem)

    def after_last_run(self) -> Iterator[Check]:
        """Yield a check that every session is still on the provider."""
        yield self._check_provider("provider_after_last_run")

    def gpu_bytes(self) -> int:
        """Return 0, since onnxruntime does not tell how much GPU memory it holds."""
        return 0

    def _check_provider(self, name: str) -> Check:
        """Return the check `name`, which fails if any session's first provider is another one."""
        wanted = PROVIDERS[self._provider]
        by_part = [runner.session.get_providers() for runner in self.runners.values()]
        fallen_back = [providers for providers in by_part if providers[0] != wanted]
        active = fallen_back[0] if fallen_back else by_part[0]
        self._job.report["providers"] = active
        advice = "Install the onnxruntime-gpu wheel built for this JetPack, or choose --provider."
        if self._provider == "tensorrt" and not _is_installed("tensorrt"):
            advice += " This Python has no tensorrt module either: use JetPack's own python3."
        problem = f"{wanted} was asked for, but onnxruntime fell back to {active[0]}. {advice}"
        return check(name, problem if fallen_back else "")


Backend = Union[TensorRTBackend, OnnxRuntimeBackend]


def open_backend(job: Job) -> Backend:
    """Load the model with the runtime that the user chose.

    If none was chosen, that is onnxruntime where it can serve the provider, and else TensorRT.
    """
    chosen = job.report.get("runtime")
    if chosen == "tensorrt" or not (chosen or _is_installed("onnxruntime")):
        return TensorRTBackend(job)
    may_switch = not chosen and _is_installed("tensorrt")
    if job.report["provider"] == "tensorrt":
        # The trial leaves its engine in the cache, so that the load which is measured builds none.
        try:
            run_apart("onnxruntime", lambda: _try_tensorrt_provider(job))
        except (RuntimeFault, ChildFailure) as fault:
            if may_switch:
                job.progress(f"Using TensorRT itself: {fault}")
                return TensorRTBackend(job)
            # The real load, below, meets the same trouble and reports it.
            log_giving_up("the trial of onnxruntime's TensorRT provider", fault)
    return OnnxRuntimeBackend(job)


def _try_tensorrt_provider(job: Job) -> None:
    """Raise `RuntimeFault` unless onnxruntime can load the model on its TensorRT provider.

    Call it in a process of its own: some releases abort at import, and loading sets variables.
    """
    import onnxruntime as ort

    if PROVIDERS["tensorrt"] not in ort.get_available_providers():
        raise RuntimeFault(f"onnxruntime {ort.__version__} has no TensorRT provider.")
    problem = OnnxRuntimeBackend(job).after_load().message
    if problem:
        raise RuntimeFault(problem)


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
