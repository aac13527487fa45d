"""Writes the entry of `qualify.check` into models.toml, unless a person has made it theirs."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qualify.cli.writing import addition, check_whole, encoded_as
from qualify.config.models_file import read_toml
from qualify.config.text_files import open_text
from qualify.config.toml_lines import toml
from qualify.one_call.errors import CheckError
from qualify.portable.files import write_atomic
from qualify.tasks._module.recording import Recording

Table = dict[str, Any]
_HEADER = "# Written by qualify.check, which rewrites it each time, until you edit it."
_COMMENTS = {
    "trust_remote_code": "The saved model is a pickle, which runs code when it is loaded.",
    "axes": "Inclusive ranges that the file must serve. Match them to what your application sends.",
}


def entry_text(name: str, table: Table) -> str:
    lines = [f"[models.{_key(name)}]", _HEADER]
    for key, value in table.items():
        if key in _COMMENTS:
            lines.append(f"# {_COMMENTS[key]}")
        if key == "options":
            lines += [
                f"options.{_key(option)} = {toml(setting)}" for option, setting in value.items()
            ]
        else:
            lines.append(f"{_key(key)} = {toml(value)}")
    return "\n".join(lines) + "\n"


def _key(name: str) -> str:
    return name if name.replace("-", "_").isidentifier() and name.isascii() else toml(name)


class EntryInFile:
    """One entry of a models.toml. Neither needs to exist yet."""

    def __init__(self, file: Path, name: str, recording: Recording) -> None:
        self._file, self._name, self._recording = file, name, recording
        data = read_toml(file) if file.exists() else {}
        self.defaults: Table = data.get("defaults", {})
        self.table: Table | None = data.get("models", {}).get(name)
        self._last_written = recording.entry_text
        self.is_edited = self.table is not None and not self._is_as_written()

    def _is_as_written(self) -> bool:
        if not self._last_written or self._last_written not in self._text():
            return False
        return bool(tomllib.loads(self._last_written)["models"][self._name] == self.table)

    def _text(self) -> str:
        with open_text(self._file) as stream:
            return stream.read()

    def require_room_for(self, keys: Mapping[str, Any]) -> None:
        """An entry of a person's runs as it is, so it must be this model's, with these keys."""
        folder, where = self._recording.folder, f"{self._file.name}: models.{self._name}"
        if folder.exists() and not self._recording.exists:
            fix = "Move it elsewhere, or pass another name."
            raise CheckError(f"{folder} is not qualify's", [("fix", fix)])
        if not (self.table and self.is_edited):
            return
        source = {key: self.table.get(key) for key in ("task", "checkpoint")}
        if source != {"task": "module", "checkpoint": self.relative(self._recording.model_file)}:
            fix = "Pass another name, or remove that entry."
            raise CheckError(f"{where} is yours, and is for another checkpoint", [("fix", fix)])
        for key, value in keys.items():
            if not _holds(written := (self.defaults | self.table).get(key), value):
                facts = [
                    ("entry", "not set" if written is None else f"{key} = {toml(written)}"),
                    ("call", f"{key} = {toml(value)}"),
                    ("fix", f"Edit the entry, or leave {key} out of the call."),
                ]
                raise CheckError(f"{where} was edited, so it is left as it is", facts)

    def require_fit(self, learnt: Mapping[str, list[int | str]]) -> None:
        """An edited entry must still describe the calls, or it could not run the new recording."""
        written = (self.table or {}).get("options", {}).get("inputs")
        if not (self.is_edited and written):
            return
        for name in sorted({*learnt, *written}):
            ours, theirs = learnt.get(name), written.get(name)
            if ours is None or theirs is None or not _describes(theirs, ours):
                facts = [
                    ("entry", f"{name} is {toml(theirs) if theirs is not None else 'not there'}"),
                    ("calls", f"{name} is {toml(ours) if ours is not None else 'not there'}"),
                    ("fix", "Mend `options.inputs`, or remove the entry to have it written anew."),
                ]
                where = f"{self._file.name}: models.{self._name}"
                raise CheckError(f"{where} was edited, and does not fit these calls", facts)

    def relative(self, path: str | os.PathLike[str]) -> str:
        """A path as the entry writes it."""
        return Path(os.path.relpath(path, self._file.parent)).as_posix()

    def bytes_with(self, text: str) -> bytes:
        """The whole file with this text as the entry. Raises `ConfigError` if that is not valid."""
        old = self._file.read_bytes() if self._file.exists() else b""
        if self.table is None:
            new = old + addition(self._file, text)
        else:
            before, after = (
                encoded_as(self._file, version) for version in (self._last_written, text)
            )
            if before not in old:  # The file mixes its line endings.
                before = self._last_written.encode()
            new = old.replace(before, after, 1)
        check_whole(self._file.name, new)
        return new

    def write(self, content: bytes) -> None:
        file = self._file.resolve()
        mode = file.stat().st_mode if file.exists() else None
        write_atomic(file, content)
        if mode:
            file.chmod(mode)


def _holds(written: Any, given: Any) -> bool:
    if isinstance(written, dict) and isinstance(given, dict):
        return all(_holds(written.get(key), value) for key, value in given.items())
    return bool(written == given)


def _describes(written: list[int | str], learnt: list[int | str]) -> bool:
    """Whether an input's written axes allow those of the calls. A name allows any size."""
    if len(written) != len(learnt):
        return False
    return all(isinstance(dim, str) or dim == other for dim, other in zip(written, learnt))
