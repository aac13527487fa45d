"""The program that runs on the device, at the far end of one ssh connection.

The host sends this file's source, so it may import only Python 3.8's standard library. It takes
the files that it lacks, runs the bundle's own replay.pyz, and sends back the result. Each message
is one line of JSON. One that announces a file is followed by that file's bytes.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any, Iterator

MARK = b"qualify-agent:"  # It starts each message, since a login script may print too.
BLOCK_BYTES = 1 << 20
_PULSE_SECONDS = 2
_KEPT = ".kept"  # Marks a bundle whose samples were asked to stay.
_sending = threading.Lock()


def encoded(**message: Any) -> bytes:
    """A message as it goes over the connection."""
    return MARK + json.dumps(message).encode() + b"\n"


def blocks(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """The next `size` bytes of a stream. Raises `EOFError` if it ends first."""
    while size > 0:
        block = stream.read(min(size, BLOCK_BYTES))
        if not block:
            raise EOFError
        size -= len(block)
        yield block


def _send(attachment: Path | None = None, **message: Any) -> None:
    with _sending:
        sys.stdout.buffer.write(encoded(**message))
        if attachment:
            with attachment.open("rb") as stream:
                shutil.copyfileobj(stream, sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _hang_up() -> None:
    """End the main thread's work, from another thread."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)


def _pulse() -> None:
    """Show the host that a long build has not lost its connection, and notice if it has."""
    with contextlib.suppress(OSError):  # The connection has broken.
        while True:
            time.sleep(_PULSE_SECONDS)
            _send()
    _hang_up()


def _end_with_connection() -> None:
    os.read(0, 1)
    _hang_up()


def _exit_once(*_: object) -> None:
    _ignore_signals()
    raise SystemExit(1)


def _ignore_signals() -> None:
    """Nothing may interrupt the removal of the samples."""
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        for block in blocks(stream, path.stat().st_size):
            digest.update(block)
    return digest.hexdigest()


def _remove_samples(bundle: Path, keep: str = "") -> None:
    """Leave only the model and the replay, which save the next run from sending them."""
    for path in bundle.iterdir():
        if path.name in ("model", "replay.pyz", keep):
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _wait_for_turn(store: Path) -> None:
    lock = os.open(store, os.O_RDONLY)  # It stays open, and so locked, until this process ends.
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        _send(line="waiting for another replay on this device")
        fcntl.flock(lock, fcntl.LOCK_EX)


def _receive_files(bundle: Path, files: dict[str, Any]) -> None:
    """Make the folder hold exactly these files. Each has a hash and a size."""
    shutil.rmtree(bundle / "device", ignore_errors=True)
    for path in [path for path in bundle.rglob("*") if path.is_file()]:
        wanted = files.get(path.relative_to(bundle).as_posix())
        if not wanted or _sha256(path) != wanted["sha256"]:
            path.unlink()
    lacking = [name for name in files if not (bundle / name).exists()]
    needed, free = sum(files[name]["bytes"] for name in lacking), shutil.disk_usage(bundle).free
    if needed > free:
        sizes = f"the bundle needs {needed / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free"
        raise OSError(f"its disk is full: {sizes}")
    _send(lacking=lacking)
    for name in lacking:
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        with (bundle / name).open("wb") as stream:
            stream.writelines(blocks(sys.stdin.buffer, files[name]["bytes"]))
        if _sha256(bundle / name) != files[name]["sha256"]:
            raise OSError(f"{name} changed on its way")


def _replay(bundle: Path, arguments: list[str], variables: dict[str, str]) -> int:
    """Run the replay, and pass on what it prints. Returns its exit code."""
    process = subprocess.Popen(
        [sys.executable, "-u", "replay.pyz", *arguments],
        cwd=bundle,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        for line in process.stdout or ():
            if not line.startswith(b"  written to "):  # That folder is about to be removed.
                _send(line=line.decode(errors="replace").rstrip()[:2000])
        return process.wait()
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):  # It is killed next.
            process.send_signal(signal.SIGINT)  # It then removes its temporary files.
            process.wait(_PULSE_SECONDS)
        with contextlib.suppress(ProcessLookupError):  # It has ended already.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _send_result(device: Path) -> None:
    """Send the replay's report, its JUnit and its engines, if it left any."""
    signoffs = list(device.rglob("signoff.json"))
    if not signoffs:
        return
    signoff = min(signoffs, key=lambda path: len(path.parts))  # Deeper ones are copies.
    folder = signoff.parent
    for path in (signoff, *folder.glob("junit.xml"), *folder.glob("*.engine")):
        _send(path, file=path.name, bytes=path.stat().st_size)


def _serve(store: Path, request: Any) -> int:
    """Receive the bundle into `store`, replay it and send the result. Returns the exit code."""
    store.mkdir(parents=True, exist_ok=True)
    store.chmod(0o700)
    _wait_for_turn(store)
    for earlier in store.glob("*/"):  # A power cut gives no chance to tidy up.
        if earlier.is_dir() and not (earlier / _KEPT).exists():
            _remove_samples(earlier)
    bundle, keep = store / request["folder"], request["keep"]
    bundle.mkdir(exist_ok=True)
    try:
        _receive_files(bundle, request["files"])
        threading.Thread(target=_end_with_connection, daemon=True).start()
        status = _replay(bundle, request["arguments"], request["variables"])
        if not keep:  # At once, since sending may stall on a dead connection.
            _remove_samples(bundle, keep="device")
        _send_result(bundle / "device")
        return status
    finally:
        _ignore_signals()
        if keep:
            (bundle / _KEPT).touch()
            _send(line=f"the bundle and its samples stay in {bundle}")
        else:
            _remove_samples(bundle)


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, _exit_once)
    threading.Thread(target=_pulse, daemon=True).start()
    store = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qualify-replay")
    with contextlib.suppress(EOFError, BrokenPipeError, SystemExit):  # The host has gone.
        request = json.loads(sys.stdin.buffer.readline()[len(MARK) :])
        try:
            _send(status=_serve(store, request))
        except OSError as error:
            _send(trouble=f"{error.strerror or error} (in {store})")
    os._exit(0)  # Python's own exit would wait for the threads' hold on the streams.


if __name__ == "__main__":
    main()
