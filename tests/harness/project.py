"""A user's project in a folder, driven through real pytest processes."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest
from forking import Forked

REPOSITORY = Path(__file__).parents[2]
full_size = pytest.mark.skipif(
    "QUALIFY_TEST_FULL_SIZE" not in os.environ, reason="it takes minutes; `make models` runs it"
)
SMALL = {"batch": [1, 3], "sequence": [2, 24]}


def toml(value):
    if isinstance(value, dict):
        pairs = (f"{json.dumps(k)} = {toml(v)}" for k, v in value.items() if v is not None)
        return "{ " + ", ".join(pairs) + " }"
    return json.dumps(value, default=str)


class Project:
    def __init__(self, root, cache):
        root.mkdir(parents=True, exist_ok=True)
        self.root, self.reports = root, root / "reports"
        # Without bytecode, each of a hundred runs would compile pytest's plugins again.
        inherited = ("PYTEST_", "GITHUB_", "QUALIFY_", "PYTHONDONTWRITEBYTECODE")
        self.env = {
            key: value for key, value in os.environ.items() if not key.startswith(inherited)
        }
        self.env |= {"QUALIFY_CACHE": str(cache), "HF_HUB_OFFLINE": "1", "COLUMNS": "100"}
        self.env["OMP_NUM_THREADS"] = "1"  # Several projects run at once.

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def models(self, entries):
        lines = []
        for name, entry in entries.items():
            lines += [f"[models.{name}]", *(f"{key} = {toml(v)}" for key, v in entry.items()), ""]
        self.write("models.toml", "\n".join(lines))
        return self

    def start(self, module, *args, env=None, **options):
        return subprocess.Popen(
            [sys.executable, "-m", module, *map(str, args)],
            **{"cwd": self.root} | options,
            env=self.env | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, module, *args, **options):
        """With any option, even `env={}`, it is a new interpreter instead of a fork."""
        if module == "pytest" and not options:
            command = ["-m", module, *map(str, args)]
            with tempfile.NamedTemporaryFile("r") as log:
                with Forked(command, stdout=log, env=self.env, cwd=self.root) as process:
                    process.wait(1500)
                return subprocess.CompletedProcess(command, process.returncode, log.read())
        with self.start(module, *args, **options) as process:
            try:
                output = process.communicate(timeout=1500)[0]
            finally:
                process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, output)

    def pytest(self, *args, **options):
        return self.run("pytest", *args, **options)

    def qualify(self, *args, **options):
        return self.run("qualify", *args, **options)

    def replay(self, model):
        command = [sys.executable, self.reports / model / "replay.pyz", "--provider", "cpu"]
        return subprocess.run(command, env=self.env, capture_output=True, text=True)

    def signoff(self, model):
        return json.loads((self.reports / model / "signoff.json").read_text())

    def junit(self, model):
        return ElementTree.parse(self.reports / model / "junit.xml").getroot()

    def verdict(self, model):
        """The verdict, once it is certain that JUnit's `signoff` case says the same."""
        verdict = self.signoff(model)["verdict"]
        last = self.junit(model).findall(".//testcase")[-1]
        assert last.get("name") == "signoff"
        assert (last.find("failure") is None) == (verdict == "qualified")
        return verdict

    def told(self, model):
        """Every failure and error in JUnit, as one line."""
        problems = [node for node in self.junit(model).iter() if node.tag in ("failure", "error")]
        assert all(node.get("message") == node.text for node in problems)
        return " ".join(" ".join(node.text for node in problems).split())

    def caveats(self, model):
        return " ".join(self.signoff(model)["caveats"])

    def assert_qualified(self, model):
        assert self.verdict(model) == "qualified", self.told(model)

    def assert_rejected(self, model, *phrases):
        assert self.verdict(model) == "rejected", self.told(model)
        for phrase in phrases:
            assert phrase in self.told(model)
        assert "could not be diagnosed" not in self.told(model)


def classifier(checkpoint: Path, **keys):
    return {"checkpoint": checkpoint, "task": "text-classification", "axes": SMALL} | keys
