"""What a bundle's device results hold against it, and on which modules they vouch for it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from qualify.errors import ConfigError, suggest
from qualify.portable.files import BundleError, sha256
from qualify.portable.modules import MODULES
from qualify.portable.replay.report import (
    ENGINES,
    DeviceReport,
    Engine,
    candidates_in,
    engine_file,
    engines_of,
)
from qualify.report.device_results import (
    DeviceResult,
    device_folders,
    has_later_patch,
    inconsistency,
    jetpack_problem,
    last_results,
    mismatch,
    read_report,
)
from qualify.report.earlier import neighbours_of
from qualify.report.rejections import Rejections, as_stored, describe
from qualify.report.stored import Signoff

HOW_TO_REPLAY = "run `qualify replay` with --device, or replay.pyz there and copy device/ back"


@dataclass
class ModuleStatus:
    """One module's last result, or the lack of one."""

    module: str | None  # None for a machine whose module is not known.
    result: DeviceResult | None = None
    objections: list[str] = field(default_factory=list)  # They bar the bundle in any case.
    gaps: list[str] = field(default_factory=list)  # They only keep it from vouching.
    is_in_fleet: bool = True

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys([*self.gaps, *self.objections]))

    @property
    def verdict(self) -> str:
        if self.result and self.result.report["verdict"] == "rejected" and self.objections:
            return "rejected"
        return "incomplete" if self.problems else "qualified"

    def about(self, text: str) -> str:
        return f"{self.module}: {text}" if self.module else text


class DeviceGate:
    """The device results of a bundle, held to its sign-off.

    `engine` is a file, or a folder of them, that must be what a replay signed. With `module`,
    only that module counts. Otherwise those of the entry do, or all if it names none.
    """

    def __init__(
        self,
        bundle: Path,
        host_signoff: Signoff,
        engine: Path | None = None,
        module: str | None = None,
    ) -> None:
        self._bundle = bundle
        self._host_signoff = host_signoff
        self._engine = engine
        self._fleet = _fleet(host_signoff, module)
        self._results = last_results(bundle)
        self._rejections = Rejections(host_signoff, [bundle])
        counted = [
            result for result in self._results if not self._fleet or result.module in self._fleet
        ]
        signers = [
            result for result in counted if engine and not engine_problems(engine, result.report)
        ]
        # The results that `engine` is compared with: those that signed it, or failing that, all.
        self._held_to_engine = (signers or counted) if engine else []
        self.statuses = list(map(self._status, self._results))
        for name in self._fleet:
            if all(status.module != name for status in self.statuses):
                gap = f"there is no device result: {HOW_TO_REPLAY}"
                self.statuses.append(ModuleStatus(name, gaps=[gap]))
        self.objections = list(dict.fromkeys(self._objections()))

    @property
    def passes(self) -> list[DeviceResult]:
        """The results that vouch for the bundle."""
        vouching = (
            status for status in self.statuses if status.is_in_fleet and not status.problems
        )
        return [status.result for status in vouching if status.result]

    @property
    def problems(self) -> list[str]:
        """Why `--require-device` is not met. The objections are among them."""
        passed = {result.module for result in self.passes}
        counted = [status for status in self.statuses if status.is_in_fleet]
        if self._fleet:
            lacking = [own for own in counted if own.module in set(self._fleet) - passed]
        else:
            lacking = [] if passed else counted
        if not any(result in self.passes for result in self._held_to_engine):
            lacking += [status for status in counted if status.result in self._held_to_engine]
        texts = [status.about(text) for status in lacking for text in status.gaps]
        if not counted:
            texts.append(f"there is no device result: {HOW_TO_REPLAY}")
        return list(dict.fromkeys([*texts, *self.objections]))

    def caveats(self) -> Iterator[str]:
        for status in self.statuses:
            if status.result and status.is_in_fleet:
                yield from map(status.about, _caveats(self._host_signoff, status.result.report))

    def _counts(self, module: str | None) -> bool:
        """Whether this module's results count. Those of a machine of no known module do."""
        return not (self._fleet and module) or module in self._fleet

    def _status(self, result: DeviceResult) -> ModuleStatus:
        gaps = list(filter(None, [mismatch(self._host_signoff, result.report)]))
        objections = list(self._against(result))
        if result.report["verdict"] == "incomplete":
            gaps.append("the device's verdict is incomplete")
        elif result.report["verdict"] != "qualified" and not objections:
            gaps.append("its last replay did not pass")
        if self._engine and result in self._held_to_engine:
            gaps += engine_problems(self._engine, result.report)
        gaps += target_problems(self._host_signoff, result.report)
        return ModuleStatus(result.module, result, objections, gaps, self._counts(result.module))

    def _objections(self) -> Iterator[str]:
        for status in self.statuses:
            if status.is_in_fleet:
                yield from map(status.about, status.objections)
        for folder in device_folders(self._bundle):
            if all(result.folder != folder for result in self._results):
                yield from self._against_other_folder(folder)
        told = {result.module for result in self._results if self._is_own_rejection(result)}
        standing = self._rejections.standing()
        for module, rejection in {item["module_name"]: item for item in standing}.items():
            if self._counts(module) and module not in told:
                yield describe(rejection)
        yield from self._rejections_elsewhere({rejection["id"] for rejection in standing})

    def _rejections_elsewhere(self, known: set[str]) -> Iterator[str]:
        """The rejections of the same file that only other bundles hold, as later ones may."""
        neighbours = Rejections(self._host_signoff, [self._bundle, *neighbours_of(self._bundle)])
        for rejection in neighbours.standing():
            if rejection["id"] not in known and self._counts(rejection["module_name"]):
                fix = "That was in another bundle. Run the suite again, and replay the new one."
                yield describe(rejection, fix)

    def _is_own_rejection(self, result: DeviceResult) -> bool:
        """Whether it rejects this very bundle, and no later pass has answered it."""
        report = result.report
        is_own = report["verdict"] == "rejected" and not mismatch(self._host_signoff, report)
        return is_own and not self._rejections.is_lifted(as_stored(report))

    def _against_other_folder(self, folder: Path) -> Iterator[str]:
        """The objections to a folder with a copy of a result, a damaged result, or none."""
        if folder.name in MODULES and not self._counts(folder.name):
            return
        if not (folder / "signoff.json").exists():
            yield from self._unsigned(folder)
            return
        try:
            copy = DeviceResult(folder, read_report(folder))
        except BundleError as error:
            yield f"the device result is damaged: {error}"
            return
        if self._counts(copy.module):
            yield from map(ModuleStatus(copy.module).about, self._against(copy))

    def _against(self, result: DeviceResult) -> Iterator[str]:
        """What one folder's result and engines hold against the bundle."""
        folder, report = result
        if folder.name in MODULES and folder.name != result.module:
            yield f"{folder} holds the result of another machine. Move it away."
        if mismatch(self._host_signoff, report) or report["verdict"] == "incomplete":
            yield from self._unsigned(folder)
        elif report["verdict"] != "qualified":
            if report["verdict"] != "rejected" or self._is_own_rejection(result):
                yield f"the device's verdict is {report['verdict']} ({folder})"
        elif problem := inconsistency(self._host_signoff, result):
            yield problem
        else:
            signed = {
                folder / engine_file(part): other for part, other in engines_of(report).items()
            }
            yield from self._unsigned(folder, but=tuple(signed))
            is_named = any(report == other.report for other in self._held_to_engine)
            for file, replayed in signed.items():
                if file.is_file():
                    yield from _other_engine(file, replayed)
                elif not is_named:
                    yield f"{file} is missing: copy it back, or name it with --engine"

    @staticmethod
    def _unsigned(folder: Path, but: tuple[Path, ...] = ()) -> Iterator[str]:
        """An objection to each engine in the folder, `but` for those that were signed."""
        saved = set(folder.glob(ENGINES)) - {*candidates_in(folder).values(), *but}
        for file in sorted(saved):
            yield f"no passing replay of this bundle signed {file}"


def _fleet(host_signoff: Signoff, module: str | None) -> list[str]:
    named = host_signoff.get("modules", [])
    if module and module not in (named or MODULES):
        advice = suggest(module, named or MODULES)
        raise ConfigError(f"--module: this bundle is not for {module!r}. {advice}")
    return [module] if module else named


def target_problems(host_signoff: Signoff, report: DeviceReport) -> Iterator[str]:
    """How the replay's machine and provider differ from those that the entry names."""
    machine, target = report["machine"], host_signoff.get("target")
    if not machine.get("jetson"):
        yield "the replay did not run on a Jetson"
    if not target:
        yield "the entry has no `target` to hold the device to"
        return
    if machine.get("jetson") and not target["l4t"]:
        yield f"{target['name']} gives no L4T to hold the Jetson to: set its `l4t`"
    yield from filter(None, [jetpack_problem(host_signoff, report)])
    if report.get("provider") != target["provider"]:
        yield f"the replay used {report.get('provider')}, not {target['provider']}"


def _caveats(host_signoff: Signoff, report: DeviceReport) -> Iterator[str]:
    if has_later_patch(host_signoff, report):
        yield (
            f"The Jetson has L4T {report['machine']['l4t']}, a later patch release than "
            f"{host_signoff['target']['name']} lists. The host's target checks assumed the "
            "earlier one. "
            "[later-patch]"
        )
    if report["machine"].get("jetson"):
        yield from report["caveats"]


def engine_problems(given: Path, report: DeviceReport) -> list[str]:
    """How an engine, or a folder with one for each part, differs from what a replay judged."""
    engines = engines_of(report)
    if not engines:
        fix = "run it again with --runtime tensorrt or --engine"
        old = "this bundle's replay.pyz cannot, so run the suite again on the host"
        return [f"the replay judged no engine: {fix if 'runtime' in report else old}"]
    if len(engines) > 1 and not given.is_dir():
        return [f"--engine must be a folder with {', '.join(map(engine_file, engines))}"]
    files = {part: given / engine_file(part) if given.is_dir() else given for part in engines}
    return [text for part in engines for text in _other_engine(files[part], engines[part])]


def _other_engine(file: Path, replayed: Engine) -> Iterator[str]:
    given = sha256(file)
    if given != replayed["sha256"]:
        hashes = f"its SHA-256 starts {given[:12]}, not {replayed['sha256'][:12]}"
        yield f"{file} is not the engine that was replayed: {hashes}"
