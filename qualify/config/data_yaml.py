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

_SPLITS = ("val", "validation", "test", "train")


def is_data_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


class DataYaml:
    def __init__(self, file: Path, keys: SampleKeys, project: Path) -> None:
        import yaml

        self._file, self._keys, self._project = file, keys, project
        try:
            self._data = yaml.load("".join(SampleFile(file, keys).lines()), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise SampleError(f"is not YAML: {' '.join(str(error).split())[:200]}") from None
        held = self._data if isinstance(self._data, dict) else {}
        splits = [name for name in _SPLITS if held.get(name)]
        if not splits:
            raise SampleError("names no `val` or `train` pictures, as YOLO's data.yaml does.")
        self.split = keys.split or ("validation" if "validation" in splits else "val")
        if not held.get(self.split):
            raise SampleError(f"has no `{self.split}`. Choose a split:", split=splits[0])
        self._names = () if _by_number(keys) else box_files.class_list_in(file, keys)

    def pictures(self) -> list[Path]:
        written = self._data[self.split]
        sources = map(self._located, written if isinstance(written, list) else [written])
        found = list(dict.fromkeys(picture for own in sources for picture in self._listed(own)))
        if found and not any(_label_file(picture).is_file() for picture in found):
            wanted = _label_file(found[0])
            raise SampleError(f"has no labels for `{self.split}`. The first would be {wanted}.")
        return found

    def truth_of(self, picture: Path) -> Truth:
        file, size = _label_file(picture), size_of_picture(picture)
        labels = file if file.is_file() else None
        return box_files.yolo(labels, self._keys, size, self._names, self._joint_numbers())

    def _joint_numbers(self) -> int:
        try:
            return math.prod(map(int, self._data.get("kpt_shape") or [0]))
        except (TypeError, ValueError):
            raise SampleError("has a `kpt_shape` that is not two numbers, as in [17, 3].") from None

    def _located(self, written: Any) -> Path:
        """A folder or a list of pictures. The file may have been written on another machine."""
        name, root = str(written).replace("\\", "/"), str(self._data.get("path") or "")
        beside = self._file.parent
        roots = [beside / root, self._project / root, *(own / root for own in _datasets_folder())]
        tried = [root / name for root in (*(roots if root else ()), beside)]
        # Roboflow writes ../valid/images for a folder that lies beside the file.
        for path in (*tried, beside / name.removeprefix("../")):
            if path.exists():
                return Path(os.path.abspath(path))
        raise SampleError(f"names {tried[0]} as `{self.split}`, which is not there. Mend `path`.")

    def _listed(self, source: Path) -> Iterator[Path]:
        if source.is_dir():
            for folder, _, names in sorted(os.walk(source, followlinks=True)):
                visible = (name for name in sorted(names) if not name.startswith("."))
                yield from filter(is_media, (Path(folder, name) for name in visible))
            return
        for line in filter(None, map(str.strip, SampleFile(source, self._keys).lines())):
            places = (folder / line.replace("\\", "/") for folder in (source.parent, self._project))
            if not (picture := next(filter(Path.is_file, places), None)):
                raise SampleError(f"lists {line} in {source.name}, and there is no such file.")
            yield picture


def _by_number(keys: SampleKeys) -> bool:
    return bool(keys.classes) and all(isinstance(label, int) for label in keys.classes or ())


def _label_file(picture: Path) -> Path:
    """The last folder called images has a twin called labels. Without one it lies beside."""
    before, images, after = picture.as_posix().rpartition("/images/")
    return Path(f"{before}/labels/{after}" if images else after).with_suffix(".txt")


def _datasets_folder() -> list[Path]:
    """Where Ultralytics keeps data sets for this user, if it has been run here."""
    folder = Path(os.environ.get("YOLO_CONFIG_DIR") or Path.home() / ".config")
    try:
        return [
            Path(json.loads((folder / "Ultralytics/settings.json").read_bytes())["datasets_dir"])
        ]
    except (OSError, ValueError, KeyError, TypeError):
        return []
