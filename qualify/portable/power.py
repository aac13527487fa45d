"""Reads a Jetson's power mode, on which latency depends. This has not run on hardware."""

from __future__ import annotations

import re
from pathlib import Path


def power_mode(root: Path = Path("/")) -> str | None:
    """Return the power mode, such as "MAXN_SUPER (mode 2)", or None if the machine has none.

    It is read from nvpmodel's files, since the nvpmodel command can need root.
    """
    status = re.search(r"pmode:0*([0-9]+)", _read(root / "var/lib/nvpmodel/status"))
    if not status:
        return None
    number = status[1]
    header = rf"^<\s*POWER_MODEL\s+ID={number}\s+NAME=([^\s>]+)"
    named = re.search(header, _read(root / "etc/nvpmodel.conf"), re.MULTILINE)
    return f"{named[1]} (mode {number})" if named else f"mode {number}"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""  # Only a Jetson has these files.
