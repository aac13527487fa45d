"""Keeps every device result and engine. An engine cannot be built again bit for bit."""

from __future__ import annotations

import contextlib
import re
import shutil
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..files import BundleError, hash_of, read_signoff, sha256, write_json
from .report import ENGINES, DeviceReport, candidates_in, engine_file, engines_of

REJECTIONS = "rejections"
# Over ssh, device/ stays on the host, and this variable holds the ids of its rejections.
REJECTIONS_VARIABLE = "QUALIFY_REJECTIONS"


def terms_of(host: Any) -> str:
    """A hash of what a replay rests on. An unchanged rerun on the host gives the same one."""
    # The first has each test's time, and the replay reads neither.
    files = {k: v for k, v in host["files"].items() if k not in ("junit.xml", "answers.json")}
    return hash_of([host.get("model"), host["verdict"], files, host.get("replay")])


def result_folders(bundle: Path, host: Any, module: str | None) -> list[Path]:
    """The folders that get the result of a replay on this module.

    A module has one of its own, so that several devices' results can be copied into one bundle.
    Unless the entry names a fleet, device/ itself has the last result too.
    """
    device = bundle / "device"
    if not module:
        return [device]
    if host.get("modules") and _module_in(device) != module:
        return [device / module]
    return [device, device / module]


def _module_in(folder: Path) -> str | None:
    with contextlib.suppress(BundleError, KeyError, TypeError):
        return read_signoff(folder)["machine"]["module_name"]
    return None


def copy_result(report: DeviceReport, source: Path, folder: Path, displaces: bool = True) -> None:
    """Make the result that lies in `source` the last one of `folder`.

    If it may not displace the one that is there, or did not finish, it goes straight to earlier/.
    """
    has_passed = report["verdict"] == "qualified"
    record_rejection(report, folder)
    if (report["verdict"] == "incomplete" or not displaces) and (folder / "signoff.json").exists():
        folder = next_folder(folder / "earlier")
    folder.mkdir(parents=True, exist_ok=True)
    shelve_result(folder)
    # These are no hard links, because copying a file over one would change the other too.
    for part in engines_of(report):
        candidate = folder / engine_file(part, passed=False)
        shutil.copyfile(source / engine_file(part, has_passed), candidate)
    for name in ("junit.xml", "signoff.json"):
        shutil.copyfile(source / name, folder / name)
    if has_passed:
        promote_engines(folder)


def id_of(report: DeviceReport) -> str:
    return hash_of(report)[:16]


def record_rejection(report: DeviceReport, folder: Path) -> None:
    """Keep a rejection under a name of its own, which no other result is ever copied over."""
    if report["verdict"] == "rejected":
        write_json(folder / REJECTIONS / id_of(report) / "signoff.json", report)


def rejections_in(device: Path) -> list[str]:
    """The id of each rejection at any depth of a bundle's device/ folder."""
    found = set()
    for file in device.rglob("signoff.json"):
        with contextlib.suppress(BundleError):
            report = read_signoff(file.parent)
            if report["verdict"] == "rejected":
                found.add(id_of(report))
    return sorted(found)


def numbered_folders(shelf: Path) -> list[Path]:
    """The newest first. The number orders them, because a device's clock may be unset."""
    found = [p for p in shelf.glob("*") if re.fullmatch(r"[0-9]+_[0-9-]{10}_[0-9]{6}", p.name)]
    return sorted(found, key=_number, reverse=True)


def _number(folder: Path) -> int:
    return int(folder.name.partition("_")[0])


def next_folder(shelf: Path) -> Path:
    number = max(map(_number, numbered_folders(shelf)), default=0) + 1
    folder = shelf / f"{number:03}_{datetime.now(timezone.utc):%Y-%m-%d_%H%M%S}"
    folder.mkdir(parents=True)
    return folder


def shelve_result(device: Path) -> dict[Path, Path]:
    """Moves the last replay's files to earlier/, except a good engine. Returns each new place."""
    paths = [device / name for name in ("signoff.json", "junit.xml")]
    paths = [path for path in (*paths, *candidates_in(device).values()) if path.exists()]
    if not paths:
        return {}
    folder = next_folder(device / "earlier")
    moved = {path.resolve(): folder / path.name for path in paths}
    for path in paths:
        path.rename(folder / path.name)
    return moved


def promote_engines(device: Path) -> list[Path]:
    """After a pass, the engines in device/ are that replay's. Returns where old ones went."""
    new = {device / engine_file(part): path for part, path in candidates_in(device).items()}
    kept = []
    for old in sorted(set(device.glob(ENGINES)) - set(new.values())):
        digest = sha256(old)
        if old not in new or sha256(new[old]) != digest:
            kept.append(_folder_for(digest, old.name, device / "earlier") / old.name)
            old.rename(kept[-1])
    for place, path in new.items():
        path.replace(place)
    return kept


def _folder_for(digest: str, name: str, shelf: Path) -> Path:
    """An engine joins the result that signed it."""
    for folder in numbered_folders(shelf):
        with contextlib.suppress(BundleError, KeyError, TypeError):
            result = read_signoff(folder)
            signed = digest in [engine["sha256"] for engine in engines_of(result).values()]
            if result["verdict"] == "qualified" and signed and not (folder / name).exists():
                return folder
    return next_folder(shelf)
