"""The options that name devices, which pytest and `qualify replay` share."""

from collections.abc import Callable


def add_device_options(add: Callable[..., object]) -> None:
    """`add` is argparse's `add_argument`, or pytest's `addoption`."""
    add(
        "--device",
        action="append",
        default=[],
        dest="qualify_devices",
        metavar="HOST",
        help="replay on this ssh destination; repeatable, takes commas",
    )
    add(
        "--device-python",
        default="python3",
        metavar="PATH",
        help="the Python that replays there; default: python3",
    )
    add("--keep-on-device", action="store_true", help="leave the bundle and its samples there")
