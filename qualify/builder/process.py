"""Runs the builder beside other work, within a time and a share of the memory."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from pydantic import TypeAdapter

from qualify.errors import Unjudged
from qualify.evidence import EngineBuild

MOST_SECONDS = 900
MEMORY_SHARE = 0.6  # Of the machine's. The tests that run meanwhile need the rest.


class BuilderProcess:
    def __init__(self, jobs: list[dict[str, object]]) -> None:
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._folder = Path(self._scratch.name)
        (self._folder / "job.json").write_text(json.dumps(jobs))
        command = [sys.executable, "-P", "-m", "qualify.builder.child", self._scratch.name]
        with open(self._folder / "log", "wb") as log:
            self._child = psutil.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log)
        self._watcher = ThreadPoolExecutor(1)
        self._stopped = self._watcher.submit(self._watch)

    def _watch(self) -> str:
        """Why it had to be stopped, if it had."""
        deadline = time.monotonic() + MOST_SECONDS
        most = MEMORY_SHARE * psutil.virtual_memory().total
        why = ""
        with contextlib.suppress(psutil.NoSuchProcess):
            while self._child.poll() is None:
                if time.monotonic() > deadline:
                    why = f"it took over {MOST_SECONDS} s"
                elif self._child.memory_info().rss > most:
                    why = f"it took over {most / 2**30:.1f} GB of memory"
                if why:
                    self._child.kill()
                time.sleep(0.05)
        return why

    def result(self) -> EngineBuild:
        why, file = self._stopped.result(), self._folder / "result.json"
        if file.exists() and not why:
            return TypeAdapter(EngineBuild).validate_json(file.read_bytes())
        last = (self._folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        title = f"NVIDIA's builder did not finish: {why or f'status {self._child.wait()}'}"
        advice = "That says nothing about the file. Run again, or on a larger machine."
        raise Unjudged(title, filter(None, [last[-300:], advice]))

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._child.kill()
        self._watcher.shutdown()
        self._child.communicate()
        self._scratch.cleanup()
