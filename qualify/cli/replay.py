"""`qualify replay`: run an existing bundle on devices, over ssh."""

from functools import partial
from pathlib import Path

from qualify.devices import fleet
from qualify.devices.connection import read_destinations
from qualify.devices.session import ReplaySettings
from qualify.errors import ConfigError
from qualify.portable.files import read_signoff, tampering, well_formed
from qualify.report import page, terminal
from qualify.report.gate import DeviceGate
from qualify.report.reservation import reserve


def replay(bundle: Path, devices: list[str], settings: ReplaySettings) -> int:
    """Replay the bundle on each ssh destination. Returns 0 only if every device passed."""
    destinations = read_destinations(devices)
    read_signoff(bundle)  # A wrong path should leave no lock beside it.
    waiting = partial(print, f"waiting for another replay of {bundle}", flush=True)
    with reserve(bundle.resolve(), "replay", waiting), well_formed(bundle):
        signoff = read_signoff(bundle)
        if "replay.pyz" not in signoff["files"]:
            raise ConfigError(f"{bundle} has no cases. Run the whole suite on the host.")
        if changed := tampering(bundle, signoff["files"]):
            raise ConfigError(f"{bundle}: {changed[0]}. Copy the folder again.")
        runs = fleet.replay_on(destinations, bundle, signoff, settings, _show)
        page.write_report(bundle, signoff)
        problems = DeviceGate(bundle, signoff).problems
    by_model = {signoff["model"]: runs}
    has_passed = all(run.verdict == "qualified" for run in runs)
    notes = list(fleet.reasons(by_model))
    if has_passed:
        for problem in problems:
            notes += terminal.wrapped(f"For `qualify verify --require-device`, {problem}")
    print("", *notes, *(line for _, line in fleet.table(by_model)), sep="\n")
    return 0 if has_passed else 1


def _show(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # In one piece, since each device has a thread.
