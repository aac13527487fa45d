"""Reads the replays' results in a bundle's device/ folder.

Each kind of Jetson, called a module, has its last result in device/<module>/, and its older ones
in earlier/ below that. A machine of no known module uses device/ itself in the same way.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from qualify.portable.files import BundleError, hash_of, read_signoff
from qualify.portable.jetson import is_later_patch, is_release
from qualify.portable.junit import printable
from qualify.portable.logs import giving_up, log_giving_up
from qualify.portable.replay.history import REJECTIONS, numbered_folders, terms_of
from qualify.portable.replay.report import DeviceReport
from qualify.report.stored import Signoff

_NOT_MODULES = ("earlier", "engines", REJECTIONS)


class DeviceResult(NamedTuple):
    """One replay's report, and the folder that holds it with its engine."""

    folder: Path
    report: DeviceReport

    @property
    def module(self) -> str | None:
        """None if it is no Jetson, or one that the replay could not tell."""
        return self.report["machine"].get("module_name")


def device_folders(bundle: Path) -> list[Path]:
    """The folders that may hold a last result: each module's, and then device/ itself."""
    device = bundle / "device"
    inside = (path for path in sorted(device.glob("[!.]*")) if path.name not in _NOT_MODULES)
    return [*filter(Path.is_dir, inside), device]


def read_report(folder: Path) -> DeviceReport:
    """A replay's signoff.json. Raises `BundleError` if it is absent or damaged."""
    report = read_signoff(folder)
    for key, kind in (("machine", dict), ("provider", str), ("tests", list)):
        if not isinstance(report.get(key), kind):
            path = folder / "signoff.json"
            raise BundleError(f"{path} has no valid {key!r}. Copy the folder again.")
    return report


def _readable(folders: list[Path]) -> Iterator[DeviceResult]:
    for folder in folders:
        if (folder / "signoff.json").exists():
            with giving_up(f"reading the result in {folder}", BundleError):
                yield DeviceResult(folder, read_report(folder))


def last_results(bundle: Path) -> list[DeviceResult]:
    """Each module's last result. The copy of one in device/ itself is left out."""
    found: list[DeviceResult] = []
    for result in _readable(device_folders(bundle)):
        if all(result.report != other.report for other in found):
            found.append(result)
    return found


def all_results(bundle: Path) -> list[DeviceResult]:
    """Every result at any depth. The last ones come first, and then the earlier, newest first."""
    last = device_folders(bundle)
    earlier = [folder for parent in last for folder in numbered_folders(parent / "earlier")]
    others = sorted(file.parent for file in (bundle / "device").rglob("signoff.json"))
    return list(_readable(list(dict.fromkeys([*last, *earlier, *others]))))


def results_for_bundle(bundle: Path, host_signoff: Signoff) -> list[DeviceResult]:
    """The last results that are for these very files, cases and limits."""
    return [result for result in last_results(bundle) if not mismatch(host_signoff, result.report)]


def mismatch(host_signoff: Signoff, report: DeviceReport) -> str:
    """Why a result is not this bundle's, or an empty string if it is."""
    # This hash covers the files, cases and limits, so it outlasts an unchanged rerun on the host.
    if report.get("host_terms") == terms_of(host_signoff):
        return ""
    # An older replay recorded no such hash, and is held to the very sign-off that it ran under.
    if report["files"] != host_signoff["files"]:
        return "the device result is for other files, cases or limits: replay this bundle"
    if report.get("host_signoff", hash_of(host_signoff)) != hash_of(host_signoff):
        return "the device result is for another signoff.json: replay this bundle"
    return ""


def inconsistency(host_signoff: Signoff, result: DeviceResult) -> str:
    """Why a pass is not borne out by its own tests and its JUnit, or an empty string."""
    tests, junit = result.report["tests"], result.folder / "junit.xml"
    passed = [printable(str(test.get("name"))) for test in tests if test.get("outcome") == "passed"]
    cases = {
        f"case[{Path(name).stem}]" for name in host_signoff["files"] if name.startswith("cases/")
    }
    if len(passed) < len(tests) or not cases <= set(passed):
        return "the device's verdict is qualified, but its tests did not all pass"
    if _passes_in(junit) != [*passed, "signoff"]:
        return f"{junit} is missing, cut or not this result's. Copy the folder again."
    return ""


def _passes_in(junit: Path) -> list[str | None]:
    """The names of the test cases that passed, which are those with no failure, error or skip."""
    try:
        cases = ElementTree.parse(junit).iter("testcase")
    except (OSError, ElementTree.ParseError) as error:
        log_giving_up(f"reading {junit}", error)
        return []
    return [case.get("name") for case in cases if all(part.tag == "system-out" for part in case)]


def jetpack_problem(host_signoff: Signoff, report: DeviceReport) -> str:
    """Says so if the machine is a Jetson with another JetPack than the target. Else it is empty."""
    target, l4t = host_signoff.get("target") or {}, str(report["machine"].get("l4t"))
    listed = target.get("l4t", ())
    if not listed or not report["machine"].get("jetson"):
        return ""
    if has_later_patch(host_signoff, report):
        return ""
    if any(is_release(l4t, prefix) for prefix in listed):
        return ""
    return f"the Jetson has L4T {l4t}, and {target['name']} is {' or '.join(listed)}"


def has_later_patch(host_signoff: Signoff, report: DeviceReport) -> bool:
    """Whether the Jetson runs a patch release of the target that is later than those listed."""
    target, l4t = host_signoff.get("target") or {}, str(report["machine"].get("l4t"))
    listed = target.get("l4t", ()) if target.get("later_patches", True) else ()
    later = any(is_later_patch(l4t, prefix) for prefix in listed)
    return later and not any(is_release(l4t, prefix) for prefix in listed)
