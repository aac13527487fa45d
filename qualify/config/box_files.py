"""Reads labelled boxes from the files of COCO, Pascal VOC and YOLO.

Every object becomes a dict with its `label`, and its `box` as left, top, right and bottom in
pixels. One that has `crowd` set counts neither as found nor as missed.
"""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from qualify.config.annotations import Size, Truth
from qualify.config.keys import SampleKeys
from qualify.config.sample_file import SampleError, SampleFile

_YAML = (".yaml", ".yml")
_MOST_BYTES = 4 << 30  # COCO's JSON is often one line.
_MOST_REASON_LETTERS = 200
_SLACK = 0.01  # Tools round a share to a little outside 0 to 1.


def coco(file: Path, keys: SampleKeys) -> Iterator[tuple[str, Truth]]:
    """Yield the name of each picture in a COCO file, as the file spells it, and its objects."""
    try:
        data = json.loads("".join(SampleFile(file, keys).lines(_MOST_BYTES)))
        categories = _by_id(data["categories"], "categories")
        images = _by_id(data["images"], "images")
        objects: dict[Any, list[Any]] = {key: [] for key in images}
        for item in data["annotations"]:
            left, top, width, height = map(float, item["bbox"])
            box = _checked([left, top, left + width, top + height])
            label = str(categories[item["category_id"]]["name"])
            labelled = {"label": label, "box": box, "crowd": item.get("iscrowd", 0)}
            objects[item["image_id"]].append(labelled)
        for key, image in images.items():
            size = _stated_size(image.get("height"), image.get("width"))
            yield str(image["file_name"]), Truth("objects", objects[key], drawn_on=size)
    except (ValueError, KeyError, TypeError) as error:
        what = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise SampleError(f"is not in COCO's form: {what}. Mend it.") from None


def _by_id(items: list[Any], key: str) -> dict[Any, Any]:
    """Return the items of one of COCO's lists by their ids. `key` names the list in errors."""
    by_id: dict[Any, Any] = {}
    for item in items:
        if by_id.setdefault(item["id"], item) != item:
            raise ValueError(f"two of its {key} have the id {item['id']}")
    return by_id


def voc(file: Path) -> Truth:
    """Return the objects of a Pascal VOC file. A difficult one is treated as COCO's crowds are."""

    def text(element: Any, path: str) -> str:
        content = element.findtext(path, "").strip()
        if not content:
            raise ValueError(f"an object has no <{path}>")
        return str(content)

    def described(element: Any) -> dict[str, Any]:
        box = [float(text(element, f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax")]
        crowd = 1 if element.findtext("difficult", "").strip() == "1" else 0
        return {"label": text(element, "name"), "box": _checked(box), "crowd": crowd}

    try:
        root = ElementTree.parse(file).getroot()
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not <annotation>")
        size = _stated_size(root.findtext("size/height"), root.findtext("size/width"))
        return Truth("objects", list(map(described, root.findall("object"))), drawn_on=size)
    except (ValueError, ElementTree.ParseError) as error:
        raise SampleError(f"has {file.name}, which is not Pascal VOC: {error}. Mend it.") from None


def yolo(
    file: Path | None,
    keys: SampleKeys,
    size: Size,
    class_list: tuple[str, ...],
    joint_numbers: int | None = None,
) -> Truth:
    """Return the objects in a YOLO label file, for a picture of this size.

    A picture with no file has no objects, and a line that repeats another counts once.
    `joint_numbers` is how many numbers follow each box. Only a data.yaml tells that, and without
    it a longer line could be an outline, a box with its joints, or a box with a score.
    """
    objects: list[dict[str, Any]] = []
    if file is not None:
        for number, line in enumerate(SampleFile(file, keys).lines(), 1):
            fields = line.split()
            if not fields:
                continue
            where = f"has {file.name}, whose line {number}"
            item = _yolo_object(fields, where, size, class_list, joint_numbers)
            if item not in objects:
                objects.append(item)
    return Truth("objects", objects, class_list=class_list, in_shares=True)


def _yolo_object(
    fields: list[str],
    where: str,
    size: Size,
    class_list: tuple[str, ...],
    joint_numbers: int | None,
) -> dict[str, Any]:
    """Return the object that one line's fields describe. An error's text starts with `where`."""
    try:
        points = _yolo_points([float(field) for field in fields[1:]], joint_numbers)
    except ValueError:
        expected = "a class, then a box's centre and size as four shares from 0 to 1"
        if joint_numbers:
            expected += f", then {joint_numbers} for joints"
        elif joint_numbers == 0:
            expected += ", or an outline"
        raise SampleError(f"{where} is not {expected}.") from None
    label = fields[0].removesuffix(".0")
    if class_list and label.isdecimal() and int(label) >= len(class_list):
        listed = f"the list of classes beside it has only {len(class_list)}"
        raise SampleError(f"{where} has class {label}, and {listed}. Mend either.")
    height, width = size
    xs = [x * width for x, _ in points]
    ys = [y * height for _, y in points]
    item: dict[str, Any] = {"label": label, "box": [min(xs), min(ys), max(xs), max(ys)]}
    if len(points) == 4:  # It may be an oriented box.
        item["outline"] = [[x, y] for x, y in zip(xs, ys)]
    return item


def _yolo_points(numbers: list[float], joint_numbers: int | None) -> list[tuple[float, float]]:
    """Return two corners of a line's box, or the points of its outline, as shares of the picture.

    Raises `ValueError` if the numbers are neither.
    """
    is_box = len(numbers) == 4 + (joint_numbers or 0)
    is_outline = joint_numbers == 0 and len(numbers) >= 6 and len(numbers) % 2 == 0
    shares = numbers[:4] if is_box else numbers
    if not (is_box or is_outline) or not all(-_SLACK <= share <= 1 + _SLACK for share in shares):
        raise ValueError
    if is_outline:
        return list(zip(shares[::2], shares[1::2]))
    x, y, width, height = shares
    return [(x - width / 2, y - height / 2), (x + width / 2, y + height / 2)]


def is_class_list(file: Path) -> bool:
    """Return whether a file is named as YOLO's tools name their lists of classes."""
    if file.name in ("classes.txt", "labelmap.txt"):
        return True
    return file.suffix.lower() in (*_YAML, ".names", ".labels")


def yolo_classes(labels: Path, keys: SampleKeys) -> tuple[str, ...]:
    """Return the class names in the list nearest to a folder of labels, or none without a list."""
    folders = [labels, labels.parent]
    if "labels" in (labels.name, labels.parent.name):  # As in valid/labels and labels/val.
        folders.append(labels.parent.parent)
    for folder in folders:
        lists = {}
        for file in sorted(folder.glob("[!.]*")):
            if is_class_list(file) and file.is_file() and (names := class_list_in(file, keys)):
                lists[file.name] = names
        if not lists:
            continue
        first = next(iter(lists.values()))
        if len(set(lists.values())) > 1:
            raise SampleError(
                f"has two lists of classes that differ: {' and '.join(lists)}. Remove one, or give "
                "the files' number for each of the model's classes, as in:",
                classes=list(range(len(first))),
            )
        return first
    return ()


def class_list_in(file: Path, keys: SampleKeys) -> tuple[str, ...]:
    """Return the class names in a text file, one a line, or under `names` in a YAML file."""
    import yaml

    lines = list(SampleFile(file, keys).lines())
    if file.suffix.lower() not in _YAML:
        return tuple(line.strip() for line in lines if line.strip())
    if not any(re.match(r"[\"']?names\b", line) for line in lines):  # It is about something else.
        return ()
    try:
        # This loader keeps every value as text, so a class called "no" stays so.
        names = yaml.load("".join(lines), yaml.BaseLoader).get("names", [])
        if isinstance(names, dict):
            names = [names[str(index)] for index in range(len(names))]
        if not isinstance(names, list):
            raise ValueError
        return tuple(map(str, names))
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())[:_MOST_REASON_LETTERS]
        raise SampleError(f"lies beside {file.name}, which is not YAML: {reason}") from None
    except (AttributeError, KeyError, ValueError):
        raise SampleError(
            f"lies beside {file.name}, whose `names` do not list the classes from 0. Mend it."
        ) from None


def _stated_size(height: Any, width: Any) -> Size | None:
    """Return the size that a file states, or None. Some tools write 0 for an unknown size."""
    size = round(float(height or 0)), round(float(width or 0))
    return size if min(size) > 0 else None


def _checked(box: list[float]) -> list[float]:
    """Return the box, or raise `ValueError` if its corners are reversed or not finite."""
    left, top, right, bottom = box
    if not all(map(math.isfinite, box)) or right < left or bottom < top:
        raise ValueError(f"the box with the corners {box} has no size")
    return box
