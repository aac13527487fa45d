"""Labels that are more than a word: tags, answers, boxes and masks, in the field's own formats."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from qualify.config.columns import WORDS, plain
from qualify.config.keys import SampleKeys
from qualify.config.sample_file import SampleError, SampleFile

_TAGS = ("nertags", "tags", "ner", "labels")
_MOST_BYTES = 4 << 30


@dataclass(frozen=True)
class Truth:
    kind: str  # "tags", "span", "objects" or "mask".
    value: Any
    words: tuple[str, ...] = ()  # Those that the tags are for.
    may_abstain: bool = False  # Some of the file's questions have no answer.


def of_record(record: dict[str, Any]) -> Truth | None:
    fields = {plain(name): value for name, value in record.items()}
    words, tags = (
        next((fields[n] for n in names if n in fields), None) for names in (WORDS, _TAGS)
    )
    if isinstance(words, list) and isinstance(tags, list):
        if len(words) != len(tags):
            raise SampleError(f"has {len(words)} tokens and {len(tags)} tags. Give one for each.")
        return Truth("tags", list(map(str, tags)), tuple(map(str, words)))
    answers = fields.get("answers", fields.get("answer")) if "context" in fields else None
    if isinstance(answers, dict):  # As the datasets library writes SQuAD.
        answers = answers.get("text")
    answers = [answers] if isinstance(answers, str) and answers else answers
    if not isinstance(answers, list):
        return None
    texts = [str(own.get("text", "") if isinstance(own, dict) else own) for own in answers]
    return Truth("span", texts, may_abstain=not texts or "isimpossible" in fields)


def conll(file: SampleFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """A word a line with its tag last, and a blank line after each sentence."""
    rows: list[list[str]] = []
    for number, line in enumerate([*file.lines(), ""], 1):
        fields = line.split()
        if len(fields) == 1:
            raise SampleError(f"line {number} has a word and no tag. Add one.")
        if fields and not line.startswith("-DOCSTART-"):
            rows.append(fields)
        elif rows:
            yield (
                number - len(rows),
                {"tokens": [r[0] for r in rows], "tags": [r[-1] for r in rows]},
            )
            rows = []


def squad(data: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        paragraphs = (own for article in data["data"] for own in article["paragraphs"])
        asked = [qa | {"context": own["context"]} for own in paragraphs for qa in own["qas"]]
    except (KeyError, TypeError) as error:
        raise SampleError(f"is not in SQuAD's form: it lacks {error}.") from None
    return enumerate(asked, start=1)


class Annotations:
    """The boxes or masks of a folder of pictures."""

    def __init__(self, source: Path, keys: SampleKeys, pictures: Path) -> None:
        self._source, self._pictures, self._keys = source, pictures, keys
        self._is_coco = bool(keys.annotations) and not source.is_dir()
        if self._is_coco:
            self._listed = self._read_coco()
        else:
            source.stat()
            found = (path for path in sorted(source.rglob("[!.]*")) if path.is_file())
            own = (path for path in found if (path.suffix == ".txt") == bool(keys.annotations))
            self._listed = {_stem(path.relative_to(source)): path for path in own}
        self._unused = set(self._listed)

    def _read_coco(self) -> dict[str, Any]:
        try:
            data = json.loads("".join(SampleFile(self._source, self._keys).lines(_MOST_BYTES)))
            names = {own["id"]: str(own["name"]) for own in data["categories"]}
            images: Any = {own["id"]: (own["file_name"], []) for own in data["images"]}
            for item in data["annotations"]:
                left, top, width, height = map(float, item["bbox"])
                box = [left, top, left + width, top + height]
                if not all(map(math.isfinite, box)):
                    raise ValueError(f"image {item['image_id']} has the box {item['bbox']}")
                own = {
                    "label": names[item["category_id"]],
                    "box": box,
                    "crowd": item.get("iscrowd", 0),
                }
                images[item["image_id"]][1].append(own)
        except (ValueError, KeyError, TypeError) as error:
            what = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise SampleError(f"is not in COCO's form: {what}. Mend it.") from None
        return {name.replace("\\", "/"): objects for name, objects in images.values()}

    def of(self, picture: Path) -> Truth | None:
        own = picture.relative_to(self._pictures)
        if self._is_coco:
            places = (own.as_posix(), f"{self._pictures.name}/{own.as_posix()}", own.name)
            name = next((place for place in places if place in self._listed), None)
            self._unused.discard(str(name))
            return Truth("objects", self._listed[name]) if name else None
        self._unused.discard(_stem(own))
        file = self._listed.get(_stem(own))
        if self._keys.masks:
            return Truth("mask", file) if file else None
        # In YOLO's layout a picture with no file has no objects.
        return Truth("objects", self._yolo(file, picture) if file else [])

    def require_all_used(self) -> None:
        """Labels that match no picture usually mean that the names do not fit."""
        left = sorted(self._unused - {"classes"})
        if left and (self._is_coco or len(left) == len(self._listed)):
            raise SampleError(
                f"has labels for {left[0]}, which is not among the pictures. Mend the name."
            )

    def _yolo(self, file: Path, picture: Path) -> list[Any]:
        (height, width), objects = size_of_picture(picture), []
        for number, line in enumerate(SampleFile(file, self._keys).lines(), 1):
            try:
                if fields := line.split():
                    x, y, across, down = sides = [float(field) for field in fields[1:]]
                    if not all(-0.01 <= side <= 1.01 for side in sides):
                        raise ValueError
                    corners = (x - across / 2, y - down / 2, x + across / 2, y + down / 2)
                    box = [edge * side for edge, side in zip(corners, (width, height) * 2)]
                    objects.append({"label": fields[0], "box": box})
            except ValueError:
                form = "a class, then a box's centre and size as four shares from 0 to 1"
                raise SampleError(f"has {file.name}, whose line {number} is not {form}.") from None
        return objects


def size_of_picture(path: Path) -> tuple[int, int]:
    """Its height and width as it is shown."""
    from PIL import ExifTags, Image

    with Image.open(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return image.size if turned else image.size[::-1]


def _stem(path: Path) -> str:
    return str(PurePosixPath(path.as_posix()).with_suffix(""))
