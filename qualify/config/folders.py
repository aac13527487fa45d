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

# Paths that go through a folder in which data sets usually keep masks, or inputs.
_IN_MASKS_FOLDER = re.compile(
    r"(.*/)?(masks|labels|annotations?|segmentation\w*|trimaps|gt\w{0,6}|ground.?truths?)/.*", re.I
)
_IN_INPUTS_FOLDER = re.compile(r"(.*/)?((jpeg)?images?|imgs?|rgb)/.*", re.I)
_MASK_ENDING = re.compile(r"[_.-](mask|seg|gt|label)s?$", re.I)  # As cat_mask.png has.
_TIMIT_SPAN = re.compile(r"^\d+ \d{4,} ")  # TIMIT starts a transcript with two sample numbers.


class Folder:
    """A folder of samples, with all that is below it but hidden files.

    Attributes:
        files: The files that the entry's pattern `files` takes, sorted.
        tables: Those of them that list the samples, such as metadata.csv.
    """

    def __init__(self, root: Path, keys: SampleKeys) -> None:
        self._root = root
        self._keys = keys
        paths = sorted(self._walk(root, ()))
        self._texts = {_stem(path): path for path in paths if path.suffix.lower() == ".txt"}
        self.files = [path for path in paths if fnmatchcase(self.name(path), keys.files or "*")]
        self.tables = [
            path
            for path in self.files
            if path.stem == "metadata" and path.suffix.lower() in FORMATS
        ]
        self._media_stems = {_stem(path) for path in paths if is_media(path)}

    def _walk(self, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        """Yield the files below a folder. Links are followed, but not back to a folder `above`."""
        real_folder = folder.resolve()
        if real_folder in above:
            return
        for name in os.listdir(folder):
            if name.startswith("."):
                continue
            path = folder / name
            if not path.exists():
                raise SampleError(f"holds {self.name(path)}, a link to nothing. Mend or remove it.")
            if path.is_dir():
                yield from self._walk(path, (*above, real_folder))
            else:
                yield path

    def name(self, path: Path) -> str:
        """Return a file's path within the folder."""
        return path.relative_to(self._root).as_posix()

    def is_label(self, path: Path) -> bool:
        """Return whether a file holds labels: a .txt named like a sample, or LibriSpeech's list."""
        is_beside_sample = path.suffix.lower() == ".txt" and _stem(path) in self._media_stems
        return is_beside_sample or path.name.endswith(".trans.txt")

    def require_only_inputs(self) -> None:
        """Raise `SampleError` if the folder seems to hold masks or a table of labels too.

        Masks would be taken for pictures, and the table would be passed over. An entry that sets
        `files` has said what it wants, and is not checked.
        """
        if self._keys.files:
            return
        media_names = [self.name(path) for path in self.files if is_media(path)]
        has_inputs_folder = any(map(_IN_INPUTS_FOLDER.fullmatch, media_names))
        for path in self.files:
            name = self.name(path)
            if is_media(path) and self._may_be_mask(path, has_inputs_folder):
                raise SampleError(
                    f"holds {name}, which may be a mask and not an input. Point `path` at the "
                    'inputs alone, or choose them with a pattern ("*" takes all), as in:',
                    files="images/*",
                )
            file_format = FORMATS.get(path.suffix.lower())
            if file_format and file_format != "json":  # A JSON file is often only notes.
                raise SampleError(
                    f"holds {name}, which may list the samples or their labels. Point `path` at "
                    "it, or to go by the files alone:",
                    files="*",
                )

    def _may_be_mask(self, path: Path, has_inputs_folder: bool) -> bool:
        """Return whether a picture's folder or name suggests that it labels another picture."""
        name = self.name(path)
        if _IN_MASKS_FOLDER.fullmatch(name):
            return True
        if has_inputs_folder and not _IN_INPUTS_FOLDER.fullmatch(name):
            return True
        without_ending = _MASK_ENDING.sub("", _stem(path))
        return without_ending != _stem(path) and without_ending in self._media_stems

    def text(self, path: Path) -> str:
        return "".join(SampleFile(path, self._keys).lines()).strip()

    def subfolder(self, path: Path) -> str | None:
        """Return the name of the folder that holds a file, or None if that is the root."""
        return path.parent.name if path.parent != self._root else None

    def label(self, path: Path) -> str | None:
        """Return the label of a recording or a picture, if it has one.

        That is the .txt of the same name, its line in LibriSpeech's list, or else its subfolder.
        """
        if label_file := self._texts.get(_stem(path)):
            text = " ".join(self.text(label_file).split())
            return _TIMIT_SPAN.sub("", text) if is_audio(path) else text
        # LibriSpeech has the transcript of 19-198-0001.flac in 19-198.trans.txt.
        chapter = _stem(path).rpartition("-")[0]
        if listing := self._texts.get(f"{chapter}.trans"):
            for line in self.text(listing).splitlines():
                name, _, transcript = line.partition(" ")
                if name == path.stem:
                    return transcript.strip()
            return None
        return self.subfolder(path)


def _stem(path: Path) -> str:
    """Return the whole path without its suffix."""
    return str(path.with_suffix(""))
