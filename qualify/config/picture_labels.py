"""Pairs each picture of a folder with its boxes or its mask.

Labelling tools name a picture by a path from another folder or machine, and the picture may have
been resized since. So names are matched by their ends, and boxes are scaled to the present size.
Anything that could be read in two ways is an error, since wrong labels would give a wrong metric.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from qualify.config import box_files
from qualify.config.annotations import Size, Truth
from qualify.config.keys import SampleKeys
from qualify.config.media import is_media
from qualify.config.sample_file import SampleError

T = TypeVar("T")
_SUFFIXES = {"coco": ".json", "voc": ".xml", "yolo": ".txt"}
_ROUNDING = 1.5  # Pixels by which a resized side may miss its exact length.
_LAST_UPRIGHT_TURN = 4  # EXIF's higher orientations swap the height and the width.
_LEAST_EXTENT = 2  # Boxes that all end before this are in shares, and not in pixels.


def picture_labels(
    source: Path, keys: SampleKeys, root: Path, pictures: list[Path]
) -> dict[Path, Truth]:
    """Return the labels of each of the pictures that has any.

    `source` is what `annotations` or `masks` names, and `root` is the pictures' folder.
    """
    source.stat()  # It raises the error for a path that is not there.
    pairing = _Pairing(root, pictures)
    if keys.masks:
        masks = pairing.with_files(source, filter(is_media, _files(source)))
        if not masks:
            raise SampleError("holds no mask that has a picture's name. Mend the names.")
        return {picture: Truth("mask", file) for picture, file in masks.items()}
    truths = _boxes(source, keys, pairing)
    boxes = [item["box"] for truth in truths.values() for item in truth.value]
    if not boxes:
        raise SampleError("gives no picture an object. Name the labels of these pictures.")
    if max(map(max, boxes)) < _LEAST_EXTENT:
        raise SampleError("has its boxes in shares of the picture. Give them in pixels.")
    return {picture: _fitted(truth, picture) for picture, truth in truths.items()}


def size_of_picture(path: Path) -> Size:
    """Return a picture's height and width as it is shown, after any turn that EXIF asks for."""
    from PIL import Image

    with Image.open(path) as image:
        width, height = image.size
    return (width, height) if _lies_on_its_side(path) else (height, width)


def turn_of_picture(path: Path) -> int:
    """Return a picture's EXIF orientation: 1 if it is stored upright, 5 to 8 if on its side."""
    from PIL import ExifTags, Image

    with Image.open(path) as image:
        return int(image.getexif().get(ExifTags.Base.Orientation) or 1)


def _lies_on_its_side(path: Path) -> bool:
    return turn_of_picture(path) > _LAST_UPRIGHT_TURN


def _same_proportions(first: Size, second: Size) -> bool:
    """Return whether one size could be the other after a resize that keeps the aspect ratio."""
    smaller, larger = sorted((first, second))
    scale = max(smaller) / max(larger)
    return all(abs(long * scale - short) <= _ROUNDING for long, short in zip(larger, smaller))


def _files(folder: Path) -> list[Path]:
    """Return the files below a folder, sorted, without the hidden ones."""
    return [path for path in sorted(folder.rglob("[!.]*")) if path.is_file()]


def _boxes(source: Path, keys: SampleKeys, pairing: "_Pairing") -> dict[Path, Truth]:
    """Return each picture's objects, from COCO's file or from a folder in any of the formats."""
    if not source.is_dir():
        return pairing.with_names(box_files.coco(source, keys))
    label_format, files = _format_of(source, keys, pairing)
    if label_format == "coco":
        return pairing.with_names(box_files.coco(files[0], keys))
    paired = pairing.with_files(source, files)
    if label_format == "voc":
        return {picture: box_files.voc(file) for picture, file in paired.items()}
    by_number = keys.classes and all(isinstance(label, int) for label in keys.classes)
    class_list = () if by_number else box_files.yolo_classes(source, keys)
    return {
        picture: box_files.yolo(paired.get(picture), keys, size_of_picture(picture), class_list)
        for picture in pairing.pictures
    }


def _format_of(folder: Path, keys: SampleKeys, pairing: "_Pairing") -> tuple[str, list[Path]]:
    """Return the name of the one format of labels that a folder holds, and its files."""
    files = [file for file in _files(folder) if not box_files.is_class_list(file)]
    by_format = {}
    for name, suffix in _SUFFIXES.items():
        if keys.annotation_format in (None, name):
            by_format[name] = [file for file in files if file.suffix.lower() == suffix]
    # The formats with a file for each picture come first. A JSON file beside those is only notes.
    per_picture = [
        name
        for name in ("voc", "yolo")
        if any(map(pairing.has_picture_for, by_format.get(name, [])))
    ]
    if len(per_picture) > 1:
        problem = "holds both Pascal VOC's and YOLO's labels. Say which to read, as in:"
        raise SampleError(problem, annotation_format=per_picture[0])
    if per_picture:
        return per_picture[0], by_format[per_picture[0]]
    listings = by_format.get("coco", [])
    if len(listings) == 1:
        return "coco", listings
    if listings:
        first = PurePosixPath(str(keys.annotations), listings[0].relative_to(folder).as_posix())
        problem = f"holds {len(listings)} JSON files. Name the one in COCO's form, as in:"
        raise SampleError(problem, annotations=str(first))
    raise SampleError(
        "holds no labels for these pictures. It takes COCO's JSON file, or for each picture a file "
        "of the same name: Pascal VOC's .xml or YOLO's .txt."
    )


def _fitted(truth: Truth, picture: Path) -> Truth:
    """Return the labels with their boxes scaled to the picture, which may have been resized."""
    if truth.in_shares:
        return truth
    size = size_of_picture(picture)
    stated = truth.drawn_on
    if not stated:
        _require_inside(truth, picture, size)
        return truth
    sizes = [size]
    if _lies_on_its_side(picture):  # Some tools label a picture as it is stored.
        sizes.append(size[::-1])
    fitting = [candidate for candidate in sizes if _same_proportions(candidate, stated)]
    if not fitting:
        raise SampleError(
            f"says that {picture.name} is {stated[1]} x {stated[0]}, and it is {size[1]} x "
            f"{size[0]}. It may have been cropped, turned or stretched. Label it as it is now."
        )
    height, width = fitting[0]
    x_scale = width / stated[1]
    y_scale = height / stated[0]
    scales = (x_scale, y_scale, x_scale, y_scale)
    scaled = [
        item | {"box": [edge * scale for edge, scale in zip(item["box"], scales)]}
        for item in truth.value
    ]
    return replace(truth, value=scaled, drawn_on=(height, width))


def _require_inside(truth: Truth, picture: Path, size: Size) -> None:
    """Raise `SampleError` if the centre of a box is outside the picture.

    Where a file states no size, that is the only sign that it was made for another size.
    """
    height, width = size
    for item in truth.value:
        left, top, right, bottom = item["box"]
        if (left + right) / 2 > width or (top + bottom) / 2 > height:
            raise SampleError(
                f"has a box outside {picture.name}, which is {width} x {height}. State the "
                "width and the height at which each picture was labelled."
            )


class _Claim(NamedTuple):
    """A label whose name may mean a picture. The higher its `fit`, the surer that is."""

    fit: int
    name: str
    label: Any


class _Pairing:
    """Matches the names in label files with the pictures below `root`, by their paths' ends."""

    def __init__(self, root: Path, pictures: list[Path]) -> None:
        self._root = root
        self.pictures = pictures
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for picture in pictures:
            for name in {picture.name, picture.stem}:
                self._by_name[name].append(picture)

    def has_picture_for(self, file: Path) -> bool:
        return file.stem in self._by_name

    def with_names(self, listed: Iterable[tuple[str, T]]) -> dict[Path, T]:
        """Pair the (name, label) items of a file that lists its pictures. All must be there."""
        paired, unmatched = self._pair(listed, lambda path: path.parts)
        if unmatched:
            raise SampleError(_no_picture(unmatched[0]))
        return paired

    def with_files(self, folder: Path, files: Iterable[Path]) -> dict[Path, Path]:
        """Pair the files of a folder that are named after pictures, as 15.txt or 15.png.txt."""
        listed = ((file.relative_to(folder).as_posix(), file) for file in files)
        paired, unmatched = self._pair(listed, lambda path: (*path.parent.parts, path.stem))
        # Spare labels are those of other pictures, unless one of these pictures lacks its own.
        if unmatched and len(paired) < len(self.pictures):
            raise SampleError(_no_picture(unmatched[0]))
        return paired

    def _pair(
        self, listed: Iterable[tuple[str, T]], parts_of: Callable[[PurePosixPath], tuple[str, ...]]
    ) -> tuple[dict[Path, T], list[str]]:
        """Return each picture's label, and the names that match no picture.

        `parts_of` splits a listed name into its folders and the picture's name. Of two names for
        one picture, the one that fits better wins.
        """
        claims: dict[Path, list[_Claim]] = defaultdict(list)
        unmatched = []
        for name, label in listed:
            parts = parts_of(PurePosixPath(name.replace("\\", "/"))) or ("",)
            if picture := self._picture_for(name, parts):
                claims[picture].append(_Claim(self._fit(parts, picture), name, label))
            else:
                unmatched.append(name)
        paired = {}
        for picture, rivals in claims.items():
            best, *others = sorted(rivals, key=lambda claim: -claim.fit)
            if others and others[0].fit == best.fit:
                both = f"{best.name} and {others[0].name}"
                raise SampleError(f"has labels for {picture.name} twice, as {both}. Remove one.")
            paired[picture] = best.label
            unmatched += [claim.name for claim in others]
        return paired, unmatched

    def _picture_for(self, name: str, parts: tuple[str, ...]) -> Path | None:
        """Return the picture that a listed name fits best, or None if it fits none."""
        fits = {picture: self._fit(parts, picture) for picture in self._by_name.get(parts[-1], ())}
        best_fit = max(fits.values(), default=0)
        if not best_fit:
            return None
        best = [picture for picture, fit in fits.items() if fit == best_fit]
        if len(best) > 1:
            both = " and ".join(picture.relative_to(self._root).as_posix() for picture in best[:2])
            fix = "Give each label its picture's folder and whole name."
            raise SampleError(f"has labels for {name}, and both {both} are called so. {fix}")
        return best[0]

    def _fit(self, parts: tuple[str, ...], picture: Path) -> int:
        """Return how surely a listed path means the picture, or 0 if their folders contradict.

        The very folders that the picture has below the root fit best. Otherwise one path must end
        with the other, and the fit grows with the number of folders that they share.
        """
        listed = parts[:-1]
        below_root = picture.relative_to(self._root).parent.parts
        absolute = picture.absolute().parent.parts
        # In YOLO's layout, labels/ mirrors images/.
        mirrored = tuple("images" if name == "labels" else name for name in listed)
        if below_root in (listed, mirrored):
            return len(absolute) + 2
        if _ends_with(absolute, listed):
            return len(listed) + 1
        if _ends_with(listed, below_root):
            return len(below_root) + 1
        return 0


def _ends_with(folders: tuple[str, ...], ending: tuple[str, ...]) -> bool:
    return folders[len(folders) - len(ending) :] == ending


def _no_picture(name: str) -> str:
    return f"has labels for {name}, which is not among the pictures. Mend the name."
