"""The commit that a project is at."""

from functools import cache
from pathlib import Path
from typing import TypedDict

from qualify.portable.children import output_of

_LEFT_BY_A_RUN = ("__pycache__", ".hypothesis", ".pytest_cache", ".cache")


class Commit(TypedDict):
    commit: str
    dirty: bool


@cache
def commit_of(project: Path, reports: Path) -> Commit | None:
    """The project's commit, or None without git. What runs write does not make it dirty."""

    def git(*words: str) -> str | None:
        return output_of(["git", "--no-optional-locks", "-C", str(project), *words])

    head = git("rev-parse", "--show-toplevel", "HEAD")
    if head is None:
        return None
    root, commit = head.splitlines()
    skipped = [f":(top,exclude,glob)**/{name}/**" for name in _LEFT_BY_A_RUN]
    if reports.resolve().is_relative_to(root):
        skipped.append(f":(top,exclude,literal){reports.resolve().relative_to(root)}")
    changes = git("status", "--porcelain", "--untracked-files=all", "--", ":/", *skipped)
    return None if changes is None else {"commit": commit, "dirty": bool(changes)}
