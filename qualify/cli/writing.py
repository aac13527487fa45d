"""Fills in templates, and adds them to a project without overwriting anything."""

import os
import shlex
import tempfile
from pathlib import Path
from typing import Any

import jinja2

from qualify.config.models_file import ModelsFile
from qualify.config.text_files import encoding_of
from qualify.config.toml_lines import toml
from qualify.errors import ConfigError


def render(template: str, **values: Any) -> str:
    """Fill in one of the files in templates/."""
    # Square brackets, because GitHub's own expressions use braces.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qualify.cli"),
        variable_start_string="[[",
        variable_end_string="]]",
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(quoted=toml, toml=toml, shell=shlex.quote)
    return environment.get_template(f"{template}.jinja").render(values)


def encoded_as(path: Path, text: str) -> bytes:
    """The text in the encoding and line endings of a file that is not empty."""
    old = path.read_bytes()
    encoding = encoding_of(path).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if old.startswith(b"\xff") else "-be"
    has_returns = "\r\n" in old.decode(encoding, "replace")
    return text.replace("\n", "\r\n" if has_returns else "\n").encode(encoding)


def addition(path: Path, text: str) -> bytes:
    """The text as it must be appended to the file, after a blank line."""
    old = path.read_bytes() if path.exists() else b""
    if not old:
        return text.encode()
    ends_a_line = old.decode(encoding_of(path), "replace").endswith("\n")
    return encoded_as(path, ("\n" if ends_a_line else "\n\n") + text)


def check_whole(name: str, content: bytes) -> None:
    """Try a models.toml elsewhere before it is written, so that a bad key changes nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, name)
        copy.write_bytes(content)
        try:
            ModelsFile(copy)
        except ConfigError as error:
            problem = str(error).replace(str(copy), name)
            raise ConfigError(f"nothing was written. {problem}") from None


def ignore_reports(project: Path) -> None:
    """Have git ignore the project's reports/ folder."""
    file = Path(os.path.relpath(project / ".gitignore"))
    rules = file.read_text(encoding_of(file), "replace").split() if file.exists() else []
    if "reports" not in {rule.removesuffix("*").strip("/") for rule in rules}:
        append(file, "/reports/\n")


def append(path: Path, text: str) -> None:
    """Add the text to a file, which need not exist, and say so."""
    verb = "added" if path.exists() else "wrote"
    data = addition(path, text)
    with path.open("ab") as stream:
        stream.write(data)
    print(f"{verb:<8}{path}")


def create(path: Path, text: str) -> None:
    """Write a new file, and say so. One that exists is kept as it is."""
    if path.exists():
        print(f"kept    {path}: it exists")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        append(path, text)
