"""The files below a folder of samples, and the labels that lie beside them."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from qualify.config.keys import SampleKeys
from qualify.config.media import is_audio, is_media
from qualify.config.records import FORMATS
from qualify.config.sample_file import SampleError, SampleFile

_ANSWERS = re.compile(
    r"(.*/)?(masks|labels|annotations?|segmentation\w*|trimaps|gt\w{0,6}|ground.?truths?)/.*", re.I
)
_INPUTS = re.compile(r"(.*/)?((jpeg)?images?|imgs?|rgb)/.*", re.I)
_TWIN = re.compile(r"[_.-](mask|seg|gt|label)s?$", re.I)
_TIMIT_SPAN = re.compile(r"^\d+ \d{4,} ")  # The first and last sample of the recording.


class Folder:
    def __init__(self, root: Path, keys: SampleKeys) -> None:
        self._root, self._keys = root, keys
        found = sorted(self._walk(root, ()))
        self._texts = {_stem(path): path for path in found if path.suffix.lower() == ".txt"}
        self.files = [path for path in found if fnmatchcase(self.name(path), keys.files or "*")]
        self.tables = [p for p in self.files if p.stem == "metadata" and p.suffix in FORMATS]
        self._media = {_stem(path) for path in found if is_media(path)}

    def _walk(self, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        """Links are followed, except back to a folder that the walk is in."""
        if (real := folder.resolve()) in above:
            return
        for path in (folder / name for name in os.listdir(folder) if not name.startswith(".")):
            if not path.exists():
                raise SampleError(f"holds {self.name(path)}, a link to nothing. Mend or remove it.")
            yield from self._walk(path, (*above, real)) if path.is_dir() else [path]

    def name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def is_label(self, path: Path) -> bool:
        twin = path.suffix.lower() == ".txt" and _stem(path) in self._media
        return twin or path.name.endswith(".trans.txt")

    def require_only_inputs(self) -> None:
        """Masks look like any picture, and a table's labels would be passed over."""
        if self._keys.files:
            return
        media = [path for path in self.files if is_media(path)]
        inputs = {bool(_INPUTS.fullmatch(self.name(path))) for path in media}
        for path in self.files:
            name, original = self.name(path), _TWIN.sub("", _stem(path))
            apart = _ANSWERS.fullmatch(name) or (len(inputs) > 1 and not _INPUTS.fullmatch(name))
            if is_media(path) and (apart or (original != _stem(path) and original in self._media)):
                raise SampleError(
                    f"holds {name}, which may be a mask and not an input. Point `path` at the "
                    'inputs alone, or choose them with a pattern ("*" takes all), as in:',
                    files="images/*",
                )
            if FORMATS.get(path.suffix.lower(), "json") != "json":
                raise SampleError(
                    f"holds {name}, which may list the samples or their labels. Point `path` at "
                    "it, or to go by the files alone:",
                    files="*",
                )

    def text(self, path: Path) -> str:
        return "".join(SampleFile(path, self._keys).lines()).strip()

    def subfolder(self, path: Path) -> str | None:
        return path.parent.name if path.parent != self._root else None

    def label(self, path: Path) -> str | None:
        """The .txt of the same name, its line in LibriSpeech's list, or else the subfolder."""
        if twin := self._texts.get(_stem(path)):
            text = " ".join(self.text(twin).split())
            return _TIMIT_SPAN.sub("", text) if is_audio(path) else text
        if listing := self._texts.get(f"{_stem(path).rpartition('-')[0]}.trans"):
            lines = (line.partition(" ") for line in self.text(listing).splitlines())
            return next((said.strip() for name, _, said in lines if name == path.stem), None)
        return self.subfolder(path)


def _stem(path: Path) -> str:
    return str(path.with_suffix(""))
