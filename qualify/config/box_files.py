"""Boxes as COCO, Pascal VOC and YOLO keep them. Each becomes a label and its corners in pixels."""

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
_MOST_BYTES = 4 << 30
_SLACK = 0.01  # Tools round a share to a little outside 0 to 1.


def coco(file: Path, keys: SampleKeys) -> Iterator[tuple[str, Truth]]:
    """Each picture's name, as the file spells it, and its objects."""
    try:
        data = json.loads("".join(SampleFile(file, keys).lines(_MOST_BYTES)))
        names = _by_id(data["categories"], "categories")
        images = _by_id(data["images"], "images")
        objects: dict[Any, list[Any]] = {key: [] for key in images}
        for item in data["annotations"]:
            left, top, width, height = map(float, item["bbox"])
            box = _checked([left, top, left + width, top + height])
            label = str(names[item["category_id"]]["name"])
            own = {"label": label, "box": box, "crowd": item.get("iscrowd", 0)}
            objects[item["image_id"]].append(own)
        for key, image in images.items():
            size = _stated_size(image.get("height"), image.get("width"))
            yield str(image["file_name"]), Truth("objects", objects[key], drawn_on=size)
    except (ValueError, KeyError, TypeError) as error:
        what = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise SampleError(f"is not in COCO's form: {what}. Mend it.") from None


def _by_id(items: list[Any], key: str) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for item in items:
        if found.setdefault(item["id"], item) != item:
            raise ValueError(f"two of its {key} have the id {item['id']}")
    return found


def voc(file: Path) -> Truth:
    """An object that is marked as difficult counts neither way, as one in COCO's crowds does."""

    def text(element: Any, path: str) -> str:
        if not (found := element.findtext(path, "").strip()):
            raise ValueError(f"an object has no <{path}>")
        return str(found)

    def described(element: Any) -> dict[str, Any]:
        box = [float(text(element, f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax")]
        crowd = int(element.findtext("difficult", "").strip() == "1")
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
    """A picture with no file has no objects, and a line that repeats another counts once.

    `joint_numbers` is how many numbers follow each box. Only a data.yaml tells that, and without
    it a longer line could be an outline, a box with its joints, or a box with a score.
    """
    height, width = size
    objects = []
    for number, line in enumerate(SampleFile(file, keys).lines() if file else (), 1):
        if not (fields := line.split()):
            continue
        where = f"has {file and file.name}, whose line {number}"
        try:
            points = _yolo_points([float(field) for field in fields[1:]], joint_numbers)
        except ValueError:
            form = "a class, then a box's centre and size as four shares from 0 to 1"
            if joint_numbers is not None:
                form += f", then {joint_numbers} for joints" if joint_numbers else ", or an outline"
            raise SampleError(f"{where} is not {form}.") from None
        label = fields[0].removesuffix(".0")
        if class_list and label.isdecimal() and int(label) >= len(class_list):
            listed = f"the list of classes beside it has only {len(class_list)}"
            raise SampleError(f"{where} has class {label}, and {listed}. Mend either.")
        across, down = [x * width for x, _ in points], [y * height for _, y in points]
        item = {"label": label, "box": [min(across), min(down), max(across), max(down)]}
        if len(points) == 4:  # It may be an oriented box.
            item["outline"] = list(map(list, zip(across, down)))
        if item not in objects:
            objects.append(item)
    return Truth("objects", objects, class_list=class_list, in_shares=True)


def _yolo_points(numbers: list[float], joint_numbers: int | None) -> list[tuple[float, float]]:
    """Two corners of a line's box, or the points of its outline."""
    is_box = len(numbers) == 4 + (joint_numbers or 0)
    is_outline = joint_numbers == 0 and len(numbers) >= 6 and len(numbers) % 2 == 0
    shares = numbers[:4] if is_box else numbers
    if not (is_box or is_outline) or not all(-_SLACK <= own <= 1 + _SLACK for own in shares):
        raise ValueError
    if is_outline:
        return list(zip(shares[::2], shares[1::2]))
    x, y, across, down = shares
    return [(x - across / 2, y - down / 2), (x + across / 2, y + down / 2)]


def is_class_list(file: Path) -> bool:
    return file.name in ("classes.txt", "labelmap.txt") or file.suffix.lower() in (
        *_YAML,
        ".names",
        ".labels",
    )


def yolo_classes(labels: Path, keys: SampleKeys) -> tuple[str, ...]:
    """The names in the nearest list of classes. It is empty if the dataset has none."""
    folders = [labels, labels.parent]
    if "labels" in (labels.name, labels.parent.name):  # As in valid/labels and labels/val.
        folders.append(labels.parent.parent)
    for folder in folders:
        files = filter(is_class_list, sorted(folder.glob("[!.]*")))
        lists = {file.name: class_list_in(file, keys) for file in files if file.is_file()}
        lists = {name: names for name, names in lists.items() if names}
        if len(set(lists.values())) > 1:
            raise SampleError(
                f"has two lists of classes that differ: {' and '.join(lists)}. Remove one, or give "
                "the files' number for each of the model's classes, as in:",
                classes=list(range(len(next(iter(lists.values()))))),
            )
        if lists:
            return next(iter(lists.values()))
    return ()


def class_list_in(file: Path, keys: SampleKeys) -> tuple[str, ...]:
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
            names = [names[str(at)] for at in range(len(names))]
        if not isinstance(names, list):
            raise ValueError
        return tuple(map(str, names))
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())[:200]
        raise SampleError(f"lies beside {file.name}, which is not YAML: {reason}") from None
    except (AttributeError, KeyError, ValueError):
        raise SampleError(
            f"lies beside {file.name}, whose `names` do not list the classes from 0. Mend it."
        ) from None


def _stated_size(height: Any, width: Any) -> Size | None:
    """Some tools write 0 for a size that they do not know."""
    size = round(float(height or 0)), round(float(width or 0))
    return size if min(size) > 0 else None


def _checked(box: list[float]) -> list[float]:
    left, top, right, bottom = box
    if not all(map(math.isfinite, box)) or right < left or bottom < top:
        raise ValueError(f"the box with the corners {box} has no size")
    return box
