"""A file of samples as lines of text, and the error that every reader of samples raises."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from qualify.config.keys import SampleKeys
from qualify.config.text_files import encoding_of

MOST_LINE_LENGTH = 1_000_000
TOP_ROWS = 200  # A file's layout is judged by so many of its first rows.
LFS_POINTER = "is a Git LFS pointer. Run `git lfs pull`."
_NAME_IT = "Save it as UTF-8, or name its encoding. For Excel in a Western language:"


class SampleError(Exception):
    """What is wrong with a file of samples, worded to follow its name. It never quotes a sample.

    `fix` has the keys that would settle it, such as `encoding="cp1252"`. The user's message then
    ends with the entry's line for the samples, with those keys added.
    """

    def __init__(self, problem: str, **fix: object) -> None:
        super().__init__(problem)
        self.fix = fix


class SampleFile:
    """A text file, with the keys of the entry that say how to read it."""

    def __init__(self, path: Path, keys: SampleKeys) -> None:
        self.path = path
        self.keys = keys

    @cached_property
    def encoding(self) -> str:
        """The encoding that the entry names, or else the one that is detected, if that is sure."""
        name = self.keys.encoding or encoding_of(self.path)
        # Guesses at other code pages are too often wrong to act on.
        if not (self.keys.encoding or name.startswith("utf") or name == "cp1252"):
            problem = f"is not UTF-8, and its code page is unclear (perhaps {name}). {_NAME_IT}"
            raise SampleError(problem, encoding="cp1252")
        return name

    @cached_property
    def top(self) -> list[str]:
        """The first lines of the file."""
        return list(islice(self.lines(), TOP_ROWS))

    def lines(self, longest: int = MOST_LINE_LENGTH) -> Iterator[str]:
        """Yield the lines with their endings, none of them over `longest` characters."""
        with self.path.open(encoding=self.encoding) as stream:
            try:
                number = 0
                while line := stream.readline(longest + 1):  # A huge line is never read whole.
                    number += 1
                    if len(line) > longest:
                        raise SampleError(f"line {number} is over {longest:,} characters. Cut it.")
                    if "\0" in line:
                        problem = f"line {number} holds binary data. Save it as UTF-8, or try:"
                        raise SampleError(problem, encoding="utf-16-le")
                    if line.startswith("version https://git-lfs"):
                        raise SampleError(LFS_POINTER)
                    # A byte order mark may start any line of joined files. DOS ends one with ^Z.
                    yield line.removeprefix("\ufeff").removesuffix("\x1a")
            except UnicodeError:
                problem = f"is not {self.encoding} throughout. {_NAME_IT}"
                raise SampleError(problem, encoding="cp1252") from None
