"""One replay on one device: sends the bundle, and takes the result into a folder on the host."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qualify.devices.connection import Connection, DeviceTrouble
from qualify.portable.files import BundleError, hash_of, sha256
from qualify.portable.junit import Check
from qualify.portable.modules import MODULES
from qualify.portable.replay.history import REJECTIONS_VARIABLE, rejections_in
from qualify.portable.replay.options import Options
from qualify.portable.replay.report import ENGINES, DeviceReport, engine_file, engines_of
from qualify.report.device_results import DeviceResult, inconsistency, read_report
from qualify.report.device_rows import cells
from qualify.report.stored import Signoff

_MOST_REPORT_BYTES = 256 << 20
_REPORTS = ("signoff.json", "junit.xml")


@dataclass(frozen=True)
class ReplaySettings:
    options: Options = field(default_factory=Options)
    python: str = "python3"  # On the device.
    keep: bool = False  # Whether the samples stay on the device.


class Shipment:
    """What every device is sent for one bundle."""

    def __init__(self, bundle: Path, host_signoff: Signoff, settings: ReplaySettings) -> None:
        self.host_signoff = host_signoff
        self.paths = {name: bundle / name for name in (*host_signoff["files"], "signoff.json")}
        options = settings.options
        if engine := options.engine:
            if engine.is_dir():
                self.paths |= {f"given/{file.name}": file for file in engine.glob(ENGINES)}
            else:
                self.paths["given"] = engine
            options = options._replace(engine=Path("given"))
        self.files: dict[str, Any] = {
            name: {
                "sha256": host_signoff["files"].get(name) or sha256(path),
                "bytes": path.stat().st_size,
            }
            for name, path in self.paths.items()
        }
        self.request = {
            "folder": re.sub(r"[^A-Za-z0-9_-]", "_", host_signoff.get("model") or "model"),
            "files": self.files,
            "arguments": options.as_arguments(),
            "variables": {REJECTIONS_VARIABLE: " ".join(rejections_in(bundle / "device"))},
            "keep": settings.keep,
        }

    def may_come_back(self, name: object) -> bool:
        """Whether a replay of this bundle writes a file of this name."""
        graphs = (Path(file) for file in self.files if file.startswith("model/"))
        parts = [graph.stem for graph in graphs if graph.suffix == ".onnx"]
        engines = [engine_file(part, passed) for part in parts for passed in (True, False)]
        return name in (*_REPORTS, *engines)


def replay_over(
    connection: Connection, shipment: Shipment, inbox: Path, show: Callable[[str], None]
) -> DeviceResult:
    """The device's result, checked against the bundle. Raises `DeviceTrouble` if there is none."""
    connection.request(**shipment.request)
    last_line = ""
    try:
        for message in connection.messages():
            if "trouble" in message:
                raise DeviceTrouble(f"the device cannot run the replay: {message['trouble']}")
            if "status" in message:
                break
            if "lacking" in message:
                _send(connection, shipment, message["lacking"], show)
            elif "line" in message:
                connection.note_stage("before the replay had finished")
                last_line = str(message["line"])
                show(last_line)
            elif "file" in message:
                _receive(connection, shipment, message, inbox)
        if message["status"] not in (0, 1) or not (inbox / "signoff.json").exists():
            raise DeviceTrouble(f"the replay ended with status {message['status']}: {last_line}")
        return _checked(shipment.host_signoff, inbox)
    except (KeyError, TypeError, ValueError, AttributeError, BundleError) as error:
        raise DeviceTrouble(f"what came back is damaged ({error})") from None


def _send(
    connection: Connection, shipment: Shipment, names: list[str], show: Callable[[str], None]
) -> None:
    sizes = {name: shipment.files[name]["bytes"] for name in names}
    megabytes = sum(sizes.values()) / 1e6
    show(f"sending {len(sizes)} of {len(shipment.files)} files, {megabytes:,.1f} MB")
    connection.note_stage("while the bundle was sent")
    for name, size in sizes.items():
        connection.send_file(shipment.paths[name], size)


def _receive(connection: Connection, shipment: Shipment, message: Any, inbox: Path) -> None:
    name, size = message["file"], int(message["bytes"])
    if not shipment.may_come_back(name):
        raise DeviceTrouble(f"the device sent {name!r}, which is no part of a result")
    if size > (_MOST_REPORT_BYTES if name in _REPORTS else shutil.disk_usage(inbox).free):
        raise DeviceTrouble(f"there is no room here for {name}, of {size / 1e6:,.0f} MB")
    connection.note_stage("while the result came back")
    connection.receive_file(inbox / name, size)


def _checked(host_signoff: Signoff, inbox: Path) -> DeviceResult:
    """The result in `inbox`. Raises `ValueError` unless it is whole, and is for this bundle."""
    result = DeviceResult(inbox, read_report(inbox))
    report = result.report
    is_for_this_signoff = report.get("host_signoff", hash_of(host_signoff)) == hash_of(host_signoff)
    if report["files"] != host_signoff["files"] or not is_for_this_signoff:
        raise ValueError("it is the result of another bundle")
    if result.module not in (None, *MODULES):  # It names a folder.
        raise ValueError(f"there is no module {result.module!r}")
    if report["verdict"] not in ("qualified", "rejected", "incomplete"):
        raise ValueError(f"there is no verdict {report['verdict']!r}")
    has_passed = report["verdict"] == "qualified"
    if not (inbox / "junit.xml").exists() or (has_passed and inconsistency(host_signoff, result)):
        raise ValueError("its tests and its JUnit do not bear out its verdict")
    arrived = {file.name: sha256(file) for file in inbox.glob(ENGINES)}
    for part, engine in engines_of(report).items():
        if arrived.get(engine_file(part, has_passed)) != engine["sha256"]:
            raise ValueError("its engine is not the one that it judged")
    _require_readable(report)
    return result


def _require_readable(report: DeviceReport) -> None:
    """Raises what the reports would, if a key that they show has another form."""
    "".join([*cells(None, report["verdict"], report), *report["reasons"], *report["caveats"]])
    for check in checks_of(report):
        "".join([check.name, check.message])


def checks_of(report: DeviceReport) -> list[Check]:
    """The checks that a replay recorded."""
    tests: list[Any] = report["tests"]
    outcomes = {name: name for name in ("passed", "failure", "error")}
    return [
        Check(
            "replay",
            test["name"],
            outcomes[test["outcome"]],
            test["message"],
            float(test["seconds"]),
        )
        for test in tests
    ]
