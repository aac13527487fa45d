"""Hides the model libraries' warnings. qualify's own checks report what those warn of."""

import contextlib
import logging
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide Python's warnings, and every log record up to the level WARNING, within the block.

    What qualify itself gives up on is still logged.
    """
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous_level)
