"""Gets a repository's files from the Hugging Face hub, or from the hub's cache on disk."""

import os
import re
import time
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from qualify.cache.cache import size_of
from qualify.errors import brief

Progress = Callable[[str], None]  # Shows the user a line.

_SAFETENSORS = "*.safetensors"
WEIGHTS = (_SAFETENSORS, "*pytorch_model*.bin", "*adapter_model.bin", "*.pt", "*.pth")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.codes", "*.jinja", "*.yaml")
_NEVER_WANTED = ("onnx/*", "openvino/*", "coreml/*", "runs/*", "checkpoint-*", ".*")
_HUB_SECONDS = 8  # How long to wait for the hub before turning to the copy on disk.
_PROGRESS_SECONDS = 5
_MOST_ERROR_LETTERS = 120  # A network error's own text can fill a screen.


class Unavailable(Exception):
    """The files cannot be had. The message tells the user why."""


class Request(NamedTuple):
    """A repository, and which of its files are needed besides the small ones."""

    name: str
    revision: str | None = None
    weights: bool = True
    code: bool = False

    def wanted(self, names: Iterable[str]) -> list[str]:
        """Return those of a repository's file names that this request needs."""
        names = [name for name in names if not matches(name, _NEVER_WANTED)]
        with_safetensors = {
            os.path.dirname(name) for name in names if name.endswith(".safetensors")
        }

        def is_wanted(name: str) -> bool:
            patterns = list(_SMALL_FILES)
            if self.weights and os.path.dirname(name) in with_safetensors:
                patterns.append(_SAFETENSORS)  # Other formats beside it hold the same weights.
            elif self.weights:
                patterns += WEIGHTS
            if self.code:
                patterns.append("*.py")
            return matches(name, patterns)

        return list(filter(is_wanted, names))


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether the name matches any of the glob patterns."""
    return any(fnmatch(name, pattern) for pattern in patterns)


def files_in(folder: Path) -> list[str]:
    """Return the relative path of every file under the folder, with forward slashes."""
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def fetch(request: Request, progress: Progress) -> tuple[Path, str]:
    """Return a folder with the requested files, and a caveat or "". Raise `Unavailable` otherwise.

    There is a caveat if the hub could not confirm that the copy on disk is up to date.
    """
    import huggingface_hub as hub

    try:
        info = hub.HfApi().model_info(request.name, revision=request.revision, timeout=_HUB_SECONDS)
    except Exception as error:
        if folder := _whole_copy(request):
            status = _http_status(error)
            why = f"answered {status}" if status else "was not reached"
            return folder, f"The hub {why}, so the copy of {request.name} on disk was used."
        raise Unavailable(_explanation(request, error)) from None
    wanted = request.wanted(file.rfilename for file in info.siblings)
    folder = _on_disk(request._replace(revision=info.sha), [])
    if folder and wanted and all((folder / name).is_file() for name in wanted):
        return folder, ""
    return _download(request, wanted, progress), ""


def _download(request: Request, wanted: list[str], progress: Progress) -> Path:
    """Download the wanted files into the hub's cache, and return their folder."""
    import huggingface_hub as hub

    hub.utils.disable_progress_bars()
    progress(f"downloading {request.name}")
    hub_cache = Path(hub.constants.HF_HUB_CACHE)
    started = time.monotonic()
    bytes_before = size_of(hub_cache)
    options = {"revision": request.revision, "allow_patterns": wanted}
    with ThreadPool(1) as pool:  # Its thread does not hold up an interrupted run.
        download = pool.apply_async(hub.snapshot_download, [request.name], options)
        download.wait(_PROGRESS_SECONDS)
        while not download.ready():
            megabytes = (size_of(hub_cache) - bytes_before) / 1e6
            progress(f"downloading: {megabytes:,.0f} MB after {time.monotonic() - started:.0f} s")
            download.wait(_PROGRESS_SECONDS)
        try:
            return Path(download.get())
        except Exception as error:
            raise Unavailable(_explanation(request, error)) from None


def _whole_copy(request: Request) -> Path | None:
    """Return the folder of the copy on disk, or None if there is none or it lacks files.

    `qualify init` leaves a copy without weights, and an interrupted download one with a few.
    """
    folder = _on_disk(request, [])
    if not (folder and request.weights):
        return folder
    present = request.wanted(files_in(folder))
    if not any(matches(name, WEIGHTS) for name in present):
        return None
    # A shard's name, such as model-00001-of-00003.safetensors, says how many there should be.
    shards = [match for name in present if (match := re.search(r"-\d+-of-(\d+)\.", name))]
    if any(len(shards) < int(match[1]) for match in shards):
        return None
    # Where the library has kept the repository's listing, it checks these against it.
    return _on_disk(request, ["config.json", "*tokenizer*.json", "*processor_config.json"])


def _on_disk(request: Request, needed: list[str]) -> Path | None:
    """Return the repository's folder in the hub's cache, or None. `needed` are glob patterns."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            request.name, revision=request.revision, local_files_only=True, allow_patterns=needed
        )
    except (OSError, ValueError):  # It has not been downloaded yet.
        return None
    return Path(folder)


def _http_status(error: Exception) -> int:
    """Return the status of the response behind an error, or 0 if there was no response."""
    return getattr(getattr(error, "response", None), "status_code", 0)


def _explanation(request: Request, error: Exception) -> str:
    """Return what an error of the hub's means, and what the user can do about it."""
    if type(error).__name__ == "RevisionNotFoundError":
        advice = "Correct `revision` in the entry or, for a base model, in adapter_config.json."
        return f"The hub has no revision {request.revision!r}. {advice}"
    if type(error).__name__ == "GatedRepoError":
        return "It is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
    status = _http_status(error)
    if status in (401, 403, 404):
        return (
            f"There is no such folder, and the hub answers {status}. Check the spelling; "
            "for a private or gated model, run `hf auth login` or set HF_TOKEN."
        )
    reason = brief(error)[:_MOST_ERROR_LETTERS]
    return (
        f"The hub cannot be reached ({reason}), and there is no whole copy on disk. "
        "Check the network, or give a folder."
    )
