"""The pictures and labels of one split of a data set that Ultralytics' data.yaml describes.

Its `download` key is a script, and is never run.
"""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qualify.config import box_files
from qualify.config.annotations import Truth
from qualify.config.keys import SampleKeys
from qualify.config.media import is_media
from qualify.config.picture_labels import size_of_picture
from qualify.config.sample_file import SampleError, SampleFile
from qualify.portable.logs import log_giving_up

_SPLITS = ("val", "validation", "test", "train")
_MOST_REASON_LETTERS = 200


def is_data_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


class DataYaml:
    """The split that the entry chooses of one data.yaml. `project` is the folder of models.toml."""

    def __init__(self, file: Path, keys: SampleKeys, project: Path) -> None:
        import yaml

        self._file = file
        self._keys = keys
        self._project = project
        try:
            self._data = yaml.load("".join(SampleFile(file, keys).lines()), yaml.BaseLoader)
        except yaml.YAMLError as error:
            reason = " ".join(str(error).split())[:_MOST_REASON_LETTERS]
            raise SampleError(f"is not YAML: {reason}") from None
        table = self._data if isinstance(self._data, dict) else {}
        splits = [name for name in _SPLITS if table.get(name)]
        if not splits:
            raise SampleError("names no `val` or `train` pictures, as YOLO's data.yaml does.")
        self.split = keys.split or ("validation" if "validation" in splits else "val")
        if not table.get(self.split):
            raise SampleError(f"has no `{self.split}`. Choose a split:", split=splits[0])
        self._class_names = (
            () if _gives_class_numbers(keys) else box_files.class_list_in(file, keys)
        )

    def pictures(self) -> list[Path]:
        """Return the split's pictures, each once. At least one of them must have labels."""
        written = self._data[self.split]
        sources = written if isinstance(written, list) else [written]
        listed: list[Path] = []
        for source in sources:
            listed += self._pictures_in(self._located(source))
        pictures = list(dict.fromkeys(listed))
        if pictures and not any(_label_file(picture).is_file() for picture in pictures):
            wanted = _label_file(pictures[0])
            raise SampleError(f"has no labels for `{self.split}`. The first would be {wanted}.")
        return pictures

    def truth_of(self, picture: Path) -> Truth:
        """Return a picture's labelled objects. One without a label file has none."""
        file = _label_file(picture)
        size = size_of_picture(picture)
        labels = file if file.is_file() else None
        return box_files.yolo(labels, self._keys, size, self._class_names, self._joint_numbers())

    def _joint_numbers(self) -> int:
        """Return how many numbers follow each box in a label file. Only poses have any."""
        try:
            return math.prod(map(int, self._data.get("kpt_shape") or [0]))
        except (TypeError, ValueError):
            raise SampleError("has a `kpt_shape` that is not two numbers, as in [17, 3].") from None

    def _located(self, written: Any) -> Path:
        """Return where the folder or the list of pictures is that the split names.

        The data.yaml may have been written on another machine, so several places are tried.
        """
        name = str(written).replace("\\", "/")
        root = str(self._data.get("path") or "")
        beside = self._file.parent
        folders = [beside, self._project, *_datasets_folder()]
        places = []
        if root:
            places += [folder / root / name for folder in folders]
        places.append(beside / name)
        # Roboflow writes ../valid/images for a folder that lies beside the file.
        places.append(beside / name.removeprefix("../"))
        for path in places:
            if path.exists():
                return Path(os.path.abspath(path))
        raise SampleError(f"names {places[0]} as `{self.split}`, which is not there. Mend `path`.")

    def _pictures_in(self, source: Path) -> Iterator[Path]:
        """Yield the pictures below a folder, or those that a text file lists."""
        if source.is_dir():
            for folder, _, names in sorted(os.walk(source, followlinks=True)):
                visible = [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
                yield from filter(is_media, visible)
            return
        for line in SampleFile(source, self._keys).lines():
            if name := line.strip():
                yield self._listed_picture(name, source)

    def _listed_picture(self, name: str, listing: Path) -> Path:
        """Return the picture that a list names, relative to the list or else to the project."""
        for folder in (listing.parent, self._project):
            picture = folder / name.replace("\\", "/")
            if picture.is_file():
                return picture
        raise SampleError(f"lists {name} in {listing.name}, and there is no such file.")


def _gives_class_numbers(keys: SampleKeys) -> bool:
    """Return whether the entry's `classes` are the files' numbers, so that no names are needed."""
    if not keys.classes:
        return False
    return all(isinstance(label, int) for label in keys.classes)


def _label_file(picture: Path) -> Path:
    """Return where a picture's labels would be: a/images/b.jpg has a/labels/b.txt.

    Without a folder called images, they lie beside the picture.
    """
    before, images, after = picture.as_posix().rpartition("/images/")
    return Path(f"{before}/labels/{after}" if images else after).with_suffix(".txt")


def _datasets_folder() -> list[Path]:
    """Return a list of the folder in which Ultralytics keeps data sets, if it has been run here."""
    folder = Path(os.environ.get("YOLO_CONFIG_DIR") or Path.home() / ".config")
    try:
        settings = json.loads((folder / "Ultralytics/settings.json").read_bytes())
        return [Path(settings["datasets_dir"])]
    except FileNotFoundError:  # It has not been run.
        return []
    except (OSError, ValueError, KeyError, TypeError) as error:
        log_giving_up("reading Ultralytics' settings", error)
        return []
