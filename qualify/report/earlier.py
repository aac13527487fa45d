"""reports/_earlier/<model>/: the bundles that a run has moved out of its way."""

import shutil
from pathlib import Path

from qualify.portable.logs import giving_up
from qualify.portable.replay.history import next_folder, numbered_folders, terms_of
from qualify.report.device_results import last_results
from qualify.report.ownership import STAGING, is_replaceable, signoff_in
from qualify.report.stored import Signoff

_EARLIER = "_earlier"


def shelf_of(folder: Path) -> Path:
    """The folder for the earlier bundles of the model whose bundle is `folder`."""
    return folder.parent / _EARLIER / folder.name


def bundles_beside(folder: Path) -> list[Path]:
    """The model's earlier bundles, and every other in the reports that a device has replayed.

    An entry may have been renamed, or have got a list of precisions, and still have the same file.
    """
    reports = folder.parent
    replayed = [*reports.glob("*/device"), *reports.glob(f"{_EARLIER}/*/*/device")]
    others = sorted(device.parent for device in replayed)
    return list(dict.fromkeys([*numbered_folders(shelf_of(folder)), *others]))


def neighbours_of(bundle: Path) -> list[Path]:
    """The bundles in the same reports as this one, which may itself be an earlier one."""
    folder = bundle.resolve()
    shelf = folder.parent
    if shelf.parent.name == _EARLIER:
        folder = shelf.parent.parent / shelf.name
    return [folder, *bundles_beside(folder)]


def set_aside(folder: Path, model_stays: bool) -> Path | None:
    """Move the bundle to its shelf, and return where it went, unless it was not worth keeping.

    With `model_stays`, model/ is copied instead, because the run is about to judge it.
    """
    # The contents move, because the folder may be a link or a mount point. The sign-off goes first.
    parts = [path for path in folder.glob("*") if not path.match(STAGING)]
    parts.sort(key=lambda path: (path.name != "signoff.json", path.name == "model"))
    if not parts or (model_stays and parts == [folder / "model"]):
        return None
    aside = next_folder(shelf_of(folder))
    for path in parts:
        if model_stays and path.name == "model":
            shutil.copytree(path, aside / path.name)
        else:
            shutil.move(path, aside / path.name)
    prune(folder, newest=1)
    return aside if aside.exists() else None


def prune(folder: Path, newest: int | None = None) -> None:
    """Delete the earlier bundles that a run could make again, or only the `newest` few of them.

    The last qualified one stays, since it may be the one in service.
    """
    bundles = numbered_folders(shelf_of(folder))
    last_good = next((b for b in bundles if signoff_in(b).get("verdict") == "qualified"), None)
    for bundle in bundles[:newest]:
        with giving_up(f"deleting {bundle}", OSError):
            if bundle != last_good and is_replaceable(bundle):
                shutil.rmtree(bundle)


def bring_back_device(folder: Path, signoff: Signoff) -> bool:
    """Move in the newest device/ for these very files, cases and limits. Returns whether it did."""
    if (folder / "device").exists():
        return False
    terms = terms_of(signoff)
    for bundle in numbered_folders(shelf_of(folder)):
        if any(result.report.get("host_terms") == terms for result in last_results(bundle)):
            shutil.move(bundle / "device", folder / "device")
            return True
    return False
