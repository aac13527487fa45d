"""Runs the builder beside other work, in a child process."""

import json
import sys

from pydantic import TypeAdapter

from qualify.evidence import EngineBuild
from qualify.portable.children import Bounds, Child

BOUNDS = Bounds(seconds=3600, memory_share=0.6)  # The tests that run meanwhile need the rest.


class BuilderProcess:
    """A running builder. Each of its `jobs` has the fields of a `BuildJob`."""

    def __init__(self, jobs: list[dict[str, object]]) -> None:
        self._child = Child("NVIDIA's builder", BOUNDS)
        folder = self._child.folder
        (folder / "job.json").write_text(json.dumps(jobs))
        self._child.run([sys.executable, "-P", "-m", "qualify.builder.child", str(folder)])

    def result(self) -> EngineBuild:
        """Wait for the build. Raises `ChildFailure` if the builder dies or is stopped."""
        self._child.wait()
        return self._read("result.json")

    def result_without_comparison(self) -> EngineBuild | None:
        """The file's own build, if the builder got that far before it failed."""
        return self._read("own.json") if (self._child.folder / "own.json").exists() else None

    def _read(self, name: str) -> EngineBuild:
        return TypeAdapter(EngineBuild).validate_json((self._child.folder / name).read_bytes())

    def close(self) -> None:
        self._child.close()
