"""The folder in which `qualify.check` keeps a model and its calls."""

import contextlib
import json
import pickle
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from qualify.tasks._module.arguments import CallForm
from qualify.users_files import read_json

FORMAT = 1


def _python() -> str:
    return ".".join(platform.python_version_tuple()[:2])


@dataclass(frozen=True)
class Recording:
    """The files in one folder such as recorded/grasp/."""

    folder: Path

    @property
    def model_file(self) -> Path:
        return self.folder / "model.pt"

    @property
    def rows_folder(self) -> Path:
        """The folder with an .npz file for each row of the calls."""
        return self.folder / "calls"

    @property
    def _form_file(self) -> Path:
        return self.folder / "call.pickle"

    @property
    def _notes_file(self) -> Path:
        return self.folder / "recording.json"

    @property
    def exists(self) -> bool:
        return self._notes_file.is_file()

    @property
    def entry_text(self) -> str:
        """The entry as `qualify.check` last wrote it, to tell whether a person has edited it."""
        return str(read_json(self._notes_file).get("entry", ""))

    def write_notes(self, entry_text: str) -> None:
        notes = {"format": FORMAT, "python": _python(), "entry": entry_text}
        self._notes_file.write_text(json.dumps(notes, indent=1) + "\n")

    def write_model(self, model: Any) -> None:
        """Save the model. A class that cannot be imported is saved with its code."""
        import cloudpickle
        import torch

        if isinstance(model, torch.jit.ScriptModule):
            torch.jit.save(model, self.model_file)
            return
        with contextlib.ExitStack() as patches:
            # PyTorch refuses to pickle these, since pickle itself could not save their classes.
            for part in filter(torch.nn.utils.parametrize.is_parametrized, model.modules()):
                state = torch.nn.Module.__getstate__
                patches.enter_context(mock.patch.object(type(part), "__getstate__", state))
            torch.save(model, self.model_file, pickle_module=cloudpickle)

    def write_form(self, form: CallForm) -> None:
        import cloudpickle

        self._form_file.write_bytes(cloudpickle.dumps(vars(form)))

    def read_form(self) -> CallForm:
        return CallForm(**pickle.loads(self._form_file.read_bytes()))

    def require_readable(self) -> None:
        """Raise unless this qualify and Python can load it. Another Python's code can crash."""
        notes = read_json(self._notes_file)
        if not notes:
            raise ValueError(f"{self.folder} holds no recording. Call qualify.check again")
        if notes["format"] > FORMAT:
            raise ValueError(f"{self.folder} has format {notes['format']}. Upgrade qualify")
        if notes["python"] != _python():
            raise ValueError(
                f"it was saved by Python {notes['python']}, and this is {_python()}. Use that "
                "version, or call qualify.check again"
            )
