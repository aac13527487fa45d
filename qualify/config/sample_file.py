"""A file of samples as lines of text, and the error that every reader of samples raises."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from qualify.config.keys import SampleKeys
from qualify.config.text_files import encoding_of

MOST_LINE_LENGTH = 1_000_000
TOP_ROWS = 200  # A file's layout is judged by these.
LFS_POINTER = "is a Git LFS pointer. Run `git lfs pull`."
_NAME_IT = "Save it as UTF-8, or name its encoding. For Excel in a Western language:"


class SampleError(Exception):
    """What is wrong, worded to follow the file's name. It never quotes a sample."""

    def __init__(self, problem: str, **fix: object) -> None:
        super().__init__(problem)
        self.fix = fix  # The keys that settle it. The message ends with their line.


class SampleFile:
    def __init__(self, path: Path, keys: SampleKeys) -> None:
        self.path, self.keys = path, keys

    @cached_property
    def encoding(self) -> str:
        name = self.keys.encoding or encoding_of(self.path)
        # Guesses at other code pages are too often wrong to act on.
        if not (self.keys.encoding or name.startswith("utf") or name == "cp1252"):
            problem = f"is not UTF-8, and its code page is unclear (perhaps {name}). {_NAME_IT}"
            raise SampleError(problem, encoding="cp1252")
        return name

    @cached_property
    def top(self) -> list[str]:
        return list(islice(self.lines(), TOP_ROWS))

    def lines(self, longest: int = MOST_LINE_LENGTH) -> Iterator[str]:
        with self.path.open(encoding=self.encoding) as stream:
            try:
                for number, line in enumerate(iter(lambda: stream.readline(longest + 1), ""), 1):
                    if len(line) > longest:
                        raise SampleError(f"line {number} is over {longest:,} characters. Cut it.")
                    if "\0" in line:
                        problem = f"line {number} holds binary data. Save it as UTF-8, or try:"
                        raise SampleError(problem, encoding="utf-16-le")
                    if line.startswith("version https://git-lfs"):
                        raise SampleError(LFS_POINTER)
                    yield line.removeprefix("\ufeff").removesuffix("\x1a")
            except UnicodeError:
                problem = f"is not {self.encoding} throughout. {_NAME_IT}"
                raise SampleError(problem, encoding="cp1252") from None
