"""Pairs each picture of a folder with its boxes or its mask."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TypeVar

from qualify.config import box_files
from qualify.config.annotations import Size, Truth
from qualify.config.keys import SampleKeys
from qualify.config.media import is_media
from qualify.config.sample_file import SampleError

T = TypeVar("T")
_FORMS = {"coco": ".json", "voc": ".xml", "yolo": ".txt"}
_ROUNDING = 1.5  # Pixels by which a resized side may miss its exact length.


def picture_labels(
    source: Path, keys: SampleKeys, root: Path, pictures: list[Path]
) -> dict[Path, Truth]:
    """`source` is what `annotations` or `masks` names, and `root` is the pictures' folder."""
    source.stat()
    pairing = _Pairing(root, pictures)
    if keys.masks:
        masks = pairing.with_files(source, filter(is_media, _files(source)))
        if not masks:
            raise SampleError("holds no mask that has a picture's name. Mend the names.")
        return {picture: Truth("mask", file) for picture, file in masks.items()}
    found = _boxes(source, keys, pairing)
    boxes = [item["box"] for truth in found.values() for item in truth.value]
    if not boxes:
        raise SampleError("gives no picture an object. Name the labels of these pictures.")
    if max(map(max, boxes)) < 2:
        raise SampleError("has its boxes in shares of the picture. Give them in pixels.")
    return {picture: _fitted(truth, picture) for picture, truth in found.items()}


def size_of_picture(path: Path) -> Size:
    """Its height and width as it is shown."""
    from PIL import Image

    with Image.open(path) as image:
        return image.size if turn_of_picture(path) > 4 else image.size[::-1]


def turn_of_picture(path: Path) -> int:
    """Its EXIF orientation: 1 if it is stored upright, and 5 to 8 if it lies on its side."""
    from PIL import ExifTags, Image

    with Image.open(path) as image:
        return int(image.getexif().get(ExifTags.Base.Orientation) or 1)


def _same_proportions(first: Size, second: Size) -> bool:
    (height, width), larger = sorted((first, second))
    scale = max(height, width) / max(larger)
    return all(abs(side * scale - own) <= _ROUNDING for side, own in zip(larger, (height, width)))


def _files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("[!.]*")) if path.is_file()]


def _boxes(source: Path, keys: SampleKeys, pairing: "_Pairing") -> dict[Path, Truth]:
    form, files = _form_of(source, keys, pairing) if source.is_dir() else ("coco", [source])
    if form == "coco":
        return pairing.with_names(box_files.coco(files[0], keys))
    paired = pairing.with_files(source, files)
    if form == "voc":
        return {picture: box_files.voc(file) for picture, file in paired.items()}
    by_number = keys.classes and all(isinstance(label, int) for label in keys.classes)
    class_list = () if by_number else box_files.yolo_classes(source, keys)
    return {
        picture: box_files.yolo(paired.get(picture), keys, size_of_picture(picture), class_list)
        for picture in pairing.pictures
    }


def _form_of(folder: Path, keys: SampleKeys, pairing: "_Pairing") -> tuple[str, list[Path]]:
    """The one form of labels that a folder holds, and its files."""
    files = [file for file in _files(folder) if not box_files.is_class_list(file)]
    by_form = {
        form: [file for file in files if file.suffix.lower() == suffix]
        for form, suffix in _FORMS.items()
        if keys.annotation_format in (None, form)
    }
    # Beside a file for each picture there is often a JSON file of notes.
    forms = [form for form, own in by_form.items() if any(map(pairing.has_picture_for, own))]
    forms = [form for form in forms if form != "coco"]
    if len(forms) > 1:
        problem = "holds both Pascal VOC's and YOLO's labels. Say which to read, as in:"
        raise SampleError(problem, annotation_format=forms[0])
    if forms:
        return forms[0], by_form[forms[0]]
    listings = by_form.get("coco", [])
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
    """With its boxes in the picture's pixels, if the picture was resized after it was labelled."""
    if truth.in_shares:
        return truth
    size = size_of_picture(picture)
    if not (stated := truth.drawn_on):
        _require_inside(truth, picture, size)
        return truth
    ways = [size, size[::-1]] if turn_of_picture(picture) > 4 else [size]
    if not (fitting := [way for way in ways if _same_proportions(way, stated)]):
        raise SampleError(
            f"says that {picture.name} is {stated[1]} x {stated[0]}, and it is {size[1]} x "
            f"{size[0]}. It may have been cropped, turned or stretched. Label it as it is now."
        )
    height, width = fitting[0]
    scales = (width / stated[1], height / stated[0]) * 2
    scaled = [
        item | {"box": [edge * scale for edge, scale in zip(item["box"], scales)]}
        for item in truth.value
    ]
    return replace(truth, value=scaled, drawn_on=(height, width))


def _require_inside(truth: Truth, picture: Path, size: Size) -> None:
    """Where a file states no size, this is the only sign that it was made for another."""
    for left, top, right, bottom in (item["box"] for item in truth.value):
        if (left + right) / 2 > size[1] or (top + bottom) / 2 > size[0]:
            raise SampleError(
                f"has a box outside {picture.name}, which is {size[1]} x {size[0]}. State the "
                "width and the height at which each picture was labelled."
            )


class _Pairing:
    """Tools keep a picture's path from another folder or machine, so paths match by their ends."""

    def __init__(self, root: Path, pictures: list[Path]) -> None:
        self._root, self.pictures = root, pictures
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for picture in pictures:
            for name in {picture.name, picture.stem}:
                self._by_name[name].append(picture)

    def has_picture_for(self, file: Path) -> bool:
        return file.stem in self._by_name

    def with_names(self, listed: Iterable[tuple[str, T]]) -> dict[Path, T]:
        """For a file that lists its pictures, all of which must be there."""
        paired, left = self._pair(listed, lambda path: path.parts)
        if left:
            raise SampleError(_no_picture(left[0]))
        return paired

    def with_files(self, folder: Path, files: Iterable[Path]) -> dict[Path, Path]:
        """For files that are named after their pictures, as 15.txt or as 15.png.txt."""
        listed = ((file.relative_to(folder).as_posix(), file) for file in files)
        paired, left = self._pair(listed, lambda path: (*path.parent.parts, path.stem))
        # Spare labels are those of other pictures, unless one of these pictures lacks its own.
        if left and len(paired) < len(self.pictures):
            raise SampleError(_no_picture(left[0]))
        return paired

    def _pair(
        self, listed: Iterable[tuple[str, T]], parts_of: Callable[[PurePosixPath], tuple[str, ...]]
    ) -> tuple[dict[Path, T], list[str]]:
        """And the names that are left over. Of two names for a picture, the closer one is its."""
        claims: dict[Path, list[tuple[int, str, T]]] = defaultdict(list)
        left = []
        for name, label in listed:
            parts = parts_of(PurePosixPath(name.replace("\\", "/"))) or ("",)
            fits = {own: self._fit(parts, own) for own in self._by_name.get(parts[-1], ())}
            best = [own for own, fit in fits.items() if fit and fit == max(fits.values())]
            if len(best) > 1:
                both = " and ".join(own.relative_to(self._root).as_posix() for own in best[:2])
                fix = "Give each label its picture's folder and whole name."
                raise SampleError(f"has labels for {name}, and both {both} are called so. {fix}")
            if best:
                claims[best[0]].append((fits[best[0]], name, label))
            else:
                left.append(name)
        paired = {}
        for picture, own in claims.items():
            first, *others = sorted(own, key=lambda claim: -claim[0])
            if others and others[0][0] == first[0]:
                both = f"{first[1]} and {others[0][1]}"
                raise SampleError(f"has labels for {picture.name} twice, as {both}. Remove one.")
            paired[picture] = first[2]
            left += [name for _, name, _ in others]
        return paired, left

    def _fit(self, parts: tuple[str, ...], picture: Path) -> int:
        """How surely a path names the picture. It is 0 if their folders contradict each other."""
        folders, own = parts[:-1], picture.relative_to(self._root).parent.parts
        whole = picture.absolute().parent.parts
        # In YOLO's layout, labels/ mirrors images/.
        if own in (folders, tuple("images" if name == "labels" else name for name in folders)):
            return len(whole) + 2
        if whole[len(whole) - len(folders) :] == folders:
            return len(folders) + 1
        return len(own) + 1 if folders[len(folders) - len(own) :] == own else 0


def _no_picture(name: str) -> str:
    return f"has labels for {name}, which is not among the pictures. Mend the name."
