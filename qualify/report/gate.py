"""Whether a device result vouches for a bundle, and for an engine."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from qualify.portable.files import BundleError, hash_of, read_signoff, sha256
from qualify.portable.jetson import is_later_patch, is_release
from qualify.portable.replay.history import numbered_folders, terms_of
from qualify.portable.replay.report import (
    ENGINES,
    DeviceReport,
    Engine,
    candidates_in,
    engine_file,
    engines_of,
)
from qualify.report.stored import Signoff


def read_device(folder: Path) -> DeviceReport | None:
    return _readable(folder / "device")


def own_device(folder: Path, host: Signoff) -> DeviceReport | None:
    """The device result, if it is for these very files, cases and limits."""
    device = read_device(folder)
    return device if device and not _other_bundle(host, device) else None


def _readable(place: Path) -> DeviceReport | None:
    with contextlib.suppress(BundleError):
        return _result(place)
    return None


def _result(place: Path) -> DeviceReport:
    device = read_signoff(place)
    for key, kind in (("machine", dict), ("provider", str), ("tests", list)):
        if not isinstance(device.get(key), kind):
            path = place / "signoff.json"
            raise BundleError(f"{path} has no valid {key!r}. Copy the folder again.")
    return device


def _why_absent(folder: Path) -> str:
    try:
        if (folder / "device/signoff.json").exists():
            _result(folder / "device")
    except BundleError as error:
        return f"the device result is damaged: {error}"
    return (
        "there is no device result: run `python3 replay.pyz` on the Jetson, and copy device/ back"
    )


def _unproven(host: Signoff, device: DeviceReport) -> bool:
    """Whether its own tests fall short of its verdict."""
    passed = {test.get("name") for test in device["tests"] if test.get("outcome") == "passed"}
    cases = {f"case[{Path(name).stem}]" for name in host["files"] if name.startswith("cases/")}
    return len(passed) < len(device["tests"]) or not cases <= passed


def _other_bundle(host: Signoff, device: DeviceReport) -> list[str]:
    if device.get("host_terms") == terms_of(host):
        return []
    if device["files"] != host["files"]:
        return ["the device result is for other files, cases or limits: replay this bundle"]
    same = device.get("host_signoff", hash_of(host)) == hash_of(host)
    return [] if same else ["the device result is for another signoff.json: replay this bundle"]


def _standing_rejection(folder: Path, host: Signoff) -> list[str]:
    """A replay that is cut short, or that runs elsewhere, does not answer a Jetson's rejection."""
    provider = (host.get("target") or {}).get("provider")
    earlier = numbered_folders(folder / "device/earlier")
    for place in (folder / "device", *earlier):
        found = _readable(place)
        if not found or found["verdict"] == "incomplete" or _other_bundle(host, found):
            continue
        if found["machine"].get("jetson") and provider in (None, found["provider"]):
            stands = found["verdict"] == "rejected" and place in earlier
            return [f"the last replay that finished on a Jetson rejected it: {place}"] * stands
    return []


def device_objections(
    folder: Path, host: Signoff, device: DeviceReport | None, engine: Path | None = None
) -> list[str]:
    """What device/ holds against the bundle. It counts even where no replay is required."""
    return _last_result(folder, host, device, engine) or _standing_rejection(folder, host)


def _last_result(
    folder: Path, host: Signoff, device: DeviceReport | None, engine: Path | None
) -> list[str]:
    place = folder / "device"
    saved = sorted(set(place.glob(ENGINES)) - set(candidates_in(place).values()))
    unsigned = [f"no passing replay of this bundle signed {file}" for file in saved]
    if device is None:
        return [_why_absent(folder)] if (folder / "device/signoff.json").exists() else unsigned
    if _other_bundle(host, device) or device["verdict"] == "incomplete":
        return unsigned
    if device["verdict"] != "qualified":
        return [f"the device's verdict is {device['verdict']}"]
    if _unproven(host, device):
        return ["the device's verdict is qualified, but its tests did not all pass"]
    signed = {place / engine_file(part): own for part, own in engines_of(device).items()}
    problems = [text for file, text in zip(saved, unsigned) if file not in signed]
    for file, replayed in signed.items():
        if file.is_file():
            problems += _other_engine(file, replayed)
        elif not engine:
            problems.append(f"{file} is missing: copy it back, or name it with --engine")
    return problems


def device_problems(
    folder: Path, host: Signoff, device: DeviceReport | None, engine: Path | None = None
) -> list[str]:
    """Why the device result does not vouch for the bundle."""
    objections = device_objections(folder, host, device, engine)
    if device is None:
        return list(dict.fromkeys([_why_absent(folder), *objections]))
    problems, machine, target = _other_bundle(host, device), device["machine"], host.get("target")
    if device["verdict"] == "incomplete":
        problems.append("the device's verdict is incomplete")
    problems += objections
    if engine:
        problems += [found for found in engine_problems(engine, device) if found not in problems]
    if not machine.get("jetson"):
        problems.append("the replay did not run on a Jetson")
    if not target:
        return [*problems, "the entry has no `target` to hold the device to"]
    l4t = str(machine.get("l4t"))
    listed = any(is_release(l4t, prefix) for prefix in target["l4t"])
    if machine.get("jetson") and not (listed or _is_updated(host, device)):
        wanted = " or ".join(target["l4t"]) or "not given: set its `l4t`"
        problems.append(f"the Jetson has L4T {l4t}, and {target['name']} is {wanted}")
    if device.get("provider") != target["provider"]:
        problems.append(f"the replay used {device.get('provider')}, not {target['provider']}")
    return problems


def _is_updated(host: Signoff, device: DeviceReport) -> bool:
    """Whether the Jetson runs a patch release of the target that is later than those listed."""
    target, l4t = host.get("target") or {}, str(device["machine"].get("l4t"))
    listed = target.get("l4t", ()) if target.get("later_patches", True) else ()
    later = any(is_later_patch(l4t, prefix) for prefix in listed)
    return later and not any(is_release(l4t, prefix) for prefix in listed)


def device_caveats(host: Signoff, device: DeviceReport | None) -> Iterator[str]:
    if device and _is_updated(host, device):
        yield (
            f"The Jetson has L4T {device['machine']['l4t']}, a later patch release than "
            f"{host['target']['name']} lists. The host's target checks assumed the earlier one. "
            "[later-patch]"
        )
    yield from device["caveats"] if device and device["machine"].get("jetson") else ()


def engine_problems(given: Path, device: DeviceReport) -> list[str]:
    """`given` is an engine, or a folder with one for each part."""
    if not (engines := engines_of(device)):
        fix = "run it again with --runtime tensorrt or --engine"
        old = "this bundle's replay.pyz cannot, so run the suite again on the host"
        return [f"the replay judged no engine: {fix if 'runtime' in device else old}"]
    if len(engines) > 1 and not given.is_dir():
        return [f"--engine must be a folder with {', '.join(map(engine_file, engines))}"]
    files = {part: given / engine_file(part) if given.is_dir() else given for part in engines}
    return [text for part in engines for text in _other_engine(files[part], engines[part])]


def _other_engine(file: Path, replayed: Engine) -> list[str]:
    given = sha256(file)
    hashes = f"its SHA-256 starts {given[:12]}, not {replayed['sha256'][:12]}"
    return [f"{file} is not the engine that was replayed: {hashes}"] * (given != replayed["sha256"])
