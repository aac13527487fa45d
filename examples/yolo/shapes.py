"""Draws a small data set of shapes, and trains a YOLO on it. It stands in for your own project."""

import argparse
import os
from pathlib import Path

import numpy as np
import yaml
from PIL import Image, ImageDraw

NAMES = ["plate", "wedge", "bar"]
# Each shape's outline around its centre. Its first three corners are its keypoints.
OUTLINES = [
    np.array([(np.cos(turn), np.sin(turn)) for turn in np.arange(12) * np.pi / 6]),
    np.array([(0, -1), (1, 1), (-1, 1)]),
    np.array([(-1, -0.4), (1, -0.4), (1, 0.4), (-1, 0.4)]),
]
SUFFIXES = {"detect": "", "segment": "-seg", "pose": "-pose", "obb": "-obb", "classify": "-cls"}
SIZES = [(192, 144), (144, 192), (160, 160)]


def placed(points, centre, radius, angle):
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return points @ turn * radius + centre


def label(task, outline, centre, radius, angle, size):
    """The numbers that follow the class in a YOLO label, as shares of the picture."""
    points = placed(outline, centre, radius, angle) / size
    if task == "segment":
        return points.ravel()
    if task == "obb":
        (left, top), (right, bottom) = outline.min(0), outline.max(0)
        frame = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
        return (placed(frame, centre, radius, angle) / size).ravel()
    low, high = points.min(0), points.max(0)
    box = [*(low + high) / 2, *(high - low)]
    if task == "pose":
        return [*box, *(number for point in points[:3] for number in (*point, 2))]
    return box


def draw(task, rng):
    """A picture with a shape in some of its quarters, and each shape's class and label."""
    size = np.array(SIZES[rng.integers(len(SIZES))])
    noise = rng.normal(rng.uniform(30, 90, 3), 10, (size[1], size[0], 3))
    picture = Image.fromarray(noise.clip(0, 255).astype(np.uint8))
    objects = []
    for quarter in rng.permutation(4)[: 1 if task == "classify" else rng.integers(1, 4)]:
        kind, radius = rng.integers(len(NAMES)), rng.uniform(14, 23)
        centre = (np.array([quarter % 2, quarter // 2]) + 0.5) * size / 2 + rng.uniform(-3, 3, 2)
        angle = rng.uniform(-0.6, 0.6) if task == "obb" else 0
        corners = placed(OUTLINES[kind], centre, radius, angle)
        colour = tuple(rng.integers(130, 256, 3).tolist())
        ImageDraw.Draw(picture).polygon(corners.ravel().tolist(), colour)
        objects.append((kind, label(task, OUTLINES[kind], centre, radius, angle, size)))
    return picture, objects


def write_data_set(root, task, train, val):
    """Returns what Ultralytics takes as `data`."""
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for number in range(count):
            picture, objects = draw(task, rng)
            if task == "classify":
                file = root / split / NAMES[objects[0][0]] / f"{number}.png"
            else:
                file = root / "images" / split / f"{number}.png"
                lines = (" ".join([str(kind), *map("{:.5f}".format, own)]) for kind, own in objects)
                (root / "labels" / split).mkdir(parents=True, exist_ok=True)
                (root / "labels" / split / f"{number}.txt").write_text("\n".join(lines))
            file.parent.mkdir(parents=True, exist_ok=True)
            picture.save(file)
    if task == "classify":
        return root
    keys = {"train": "images/train", "val": "images/val", "names": NAMES}
    if task == "pose":
        keys["kpt_shape"] = [3, 3]
    (root / "data.yaml").write_text(yaml.safe_dump(keys))
    return root / "data.yaml"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=SUFFIXES, default="detect")
    parser.add_argument("--network", help="default: YOLO11n for the task")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--pictures", type=int, default=480)
    args = parser.parse_args()

    os.environ["YOLO_OFFLINE"] = "true"
    from ultralytics import YOLO

    data = write_data_set(Path("shapes").absolute(), args.task, args.pictures, 120)
    model = YOLO(args.network or f"yolo11n{SUFFIXES[args.task]}.yaml", task=args.task)
    settings = {"optimizer": "AdamW", "lr0": 0.003, "nbs": 16, "warmup_epochs": 0, "amp": False}
    settings |= {"mosaic": 0, "fliplr": 0, "scale": 0.2, "val": False, "plots": False, "workers": 0}
    if args.task == "classify":  # These would hide the one small shape.
        settings |= {"auto_augment": None, "erasing": 0}
    runs = Path("runs").absolute()
    model.train(data=str(data), imgsz=args.size, epochs=args.epochs, project=runs, **settings)
    Path(model.trainer.best).replace("best.pt")


if __name__ == "__main__":
    main()
