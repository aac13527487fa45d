"""Keeps every result and engine that a replay has made, in the bundle's device/ folder.

No engine is ever lost, since TensorRT cannot build it again bit for bit. Nor is a rejection, so a
later pass cannot hide it. A result's folder, which is device/ or device/<module>/, holds:

    signoff.json, junit.xml           the last result
    model.engine                      the last engine that passed
    candidate.engine                  the last result's engine, if that did not pass
    earlier/001_2025-01-31_120000/    an earlier result, and its engine once that is replaced
    rejections/<id>/signoff.json      a copy of each result that rejected the file
"""

from __future__ import annotations

import re
import shutil
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..files import BundleError, hash_of, read_signoff, sha256, write_json
from ..logs import giving_up
from .report import ENGINES, DeviceReport, candidates_in, engine_file, engines_of

REJECTIONS = "rejections"
# Over ssh, device/ stays on the host, and this variable holds the ids of its rejections.
REJECTIONS_VARIABLE = "QUALIFY_REJECTIONS"
_NUMBERED_FOLDER = re.compile(r"[0-9]+_[0-9-]{10}_[0-9]{6}")  # A number, a date and a time.


def terms_of(host_signoff: Any) -> str:
    """Return a hash of what a replay rests on in the host's sign-off.

    An unchanged rerun on the host gives the same hash, so the device's result stays valid.
    """
    # junit.xml has each test's time, and the replay reads neither file.
    ignored = ("junit.xml", "answers.json")
    files = {name: digest for name, digest in host_signoff["files"].items() if name not in ignored}
    return hash_of(
        [host_signoff.get("model"), host_signoff["verdict"], files, host_signoff.get("replay")]
    )


def result_folders(bundle: Path, host_signoff: Any, module: str | None) -> list[Path]:
    """Return the folders that get the result of a replay on this Jetson module.

    A module has one of its own, so that several devices' results can be copied into one bundle.
    device/ itself gets the result too, unless the host's sign-off lists `modules` and device/ does
    not already hold a result from this one.
    """
    device = bundle / "device"
    if not module:
        return [device]
    if host_signoff.get("modules") and _module_in(device) != module:
        return [device / module]
    return [device, device / module]


def _module_in(folder: Path) -> str | None:
    """Return the module on which a folder's result was made, or None if that is not known."""
    with giving_up("reading the last result's module", BundleError, KeyError, TypeError):
        return read_signoff(folder)["machine"]["module_name"]
    return None


def copy_result(report: DeviceReport, source: Path, folder: Path, displaces: bool = True) -> None:
    """Make the result that lies in `source` the last one of `folder`.

    If it may not displace the one that is there, or did not finish, it goes straight to earlier/.
    """
    has_passed = report["verdict"] == "qualified"
    record_rejection(report, folder)
    may_displace = displaces and report["verdict"] != "incomplete"
    if not may_displace and (folder / "signoff.json").exists():
        folder = next_folder(folder / "earlier")
    folder.mkdir(parents=True, exist_ok=True)
    shelve_result(folder)
    # These are not hard links, because copying a file over one would change the other too.
    for part in engines_of(report):
        candidate = folder / engine_file(part, passed=False)
        shutil.copyfile(source / engine_file(part, has_passed), candidate)
    for name in ("junit.xml", "signoff.json"):
        shutil.copyfile(source / name, folder / name)
    if has_passed:
        promote_engines(folder)


def id_of(report: DeviceReport) -> str:
    """Return a short hash that names one result."""
    return hash_of(report)[:16]


def record_rejection(report: DeviceReport, folder: Path) -> None:
    """Keep a rejection under a name of its own, which no other result is ever copied over."""
    if report["verdict"] == "rejected":
        write_json(folder / REJECTIONS / id_of(report) / "signoff.json", report)


def rejections_in(device: Path) -> list[str]:
    """Return the id of each rejection at any depth of a bundle's device/ folder."""
    ids = set()
    for file in device.rglob("signoff.json"):
        with giving_up("reading an earlier result", BundleError):
            report = read_signoff(file.parent)
            if report["verdict"] == "rejected":
                ids.add(id_of(report))
    return sorted(ids)


def numbered_folders(shelf: Path) -> list[Path]:
    """Return the folders that `next_folder` has made in `shelf`, the newest first.

    Their numbers order them, and not their dates, because a device's clock may be unset.
    """
    folders = [path for path in shelf.glob("*") if _NUMBERED_FOLDER.fullmatch(path.name)]
    return sorted(folders, key=_number, reverse=True)


def _number(folder: Path) -> int:
    return int(folder.name.partition("_")[0])


def next_folder(shelf: Path) -> Path:
    """Make and return a new folder in `shelf`, named by the next number and the time."""
    number = max(map(_number, numbered_folders(shelf)), default=0) + 1
    folder = shelf / f"{number:03}_{datetime.now(timezone.utc):%Y-%m-%d_%H%M%S}"
    folder.mkdir(parents=True)
    return folder


def shelve_result(device: Path) -> dict[Path, Path]:
    """Move the last result to earlier/, and return each file's new path by its old one.

    An engine that has passed stays where it is.
    """
    paths = [device / "signoff.json", device / "junit.xml", *candidates_in(device).values()]
    paths = [path for path in paths if path.exists()]
    if not paths:
        return {}
    folder = next_folder(device / "earlier")
    moved = {path.resolve(): folder / path.name for path in paths}
    for path in paths:
        path.rename(folder / path.name)
    return moved


def promote_engines(device: Path) -> list[Path]:
    """After a pass, give the candidate engines their final names in place of the old engines.

    Return the paths in earlier/ that the old engines went to. One that is equal to its successor
    is simply replaced.
    """
    candidate_for = {
        device / engine_file(part): candidate for part, candidate in candidates_in(device).items()
    }
    old_engines = sorted(set(device.glob(ENGINES)) - set(candidate_for.values()))
    shelved = []
    for old in old_engines:
        digest = sha256(old)
        if old not in candidate_for or sha256(candidate_for[old]) != digest:
            destination = _folder_for_engine(digest, old.name, device / "earlier") / old.name
            old.rename(destination)
            shelved.append(destination)
    for final_path, candidate in candidate_for.items():
        candidate.replace(final_path)
    return shelved


def _folder_for_engine(digest: str, name: str, shelf: Path) -> Path:
    """Return the folder in `shelf` of the result that passed this engine, or else a new one."""
    for folder in numbered_folders(shelf):
        with giving_up("reading an earlier result", BundleError, KeyError, TypeError):
            result = read_signoff(folder)
            has_judged_it = digest in [engine["sha256"] for engine in engines_of(result).values()]
            if result["verdict"] == "qualified" and has_judged_it and not (folder / name).exists():
                return folder
    return next_folder(shelf)
