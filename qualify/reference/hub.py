"""Gets a repository's files from the hub, or from its cache on disk."""

import contextlib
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

Progress = Callable[[str], None]

WEIGHTS = ("*.safetensors", "*pytorch_model*.bin", "*adapter_model.bin", "*.pt", "*.pth")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.codes", "*.jinja", "*.yaml")
_OTHER_FORMATS = ("onnx/*", "openvino/*", "coreml/*", "runs/*", "checkpoint-*", ".*")
_HUB_SECONDS = 8


class Unavailable(Exception):
    """Why the files cannot be had."""


class Request(NamedTuple):
    name: str
    revision: str | None = None
    weights: bool = True
    code: bool = False

    def wanted(self, names: Iterable[str]) -> list[str]:
        names = [name for name in names if not matches(name, _OTHER_FORMATS)]
        safe = {os.path.dirname(name) for name in names if name.endswith(".safetensors")}

        def is_wanted(name: str) -> bool:
            weights = WEIGHTS[: 1 if os.path.dirname(name) in safe else None] * self.weights
            return matches(name, (*_SMALL_FILES, *weights, *["*.py"] * self.code))

        return list(filter(is_wanted, names))


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def fetch(request: Request, progress: Progress) -> tuple[Path, str]:
    """The folder, and a caveat if the hub did not vouch for it."""
    import huggingface_hub as hub

    try:
        info = hub.HfApi().model_info(request.name, revision=request.revision, timeout=_HUB_SECONDS)
    except Exception as error:
        if folder := _whole_copy(request):
            why = f"answered {_status(error)}" if _status(error) else "was not reached"
            return folder, f"The hub {why}, so the copy of {request.name} on disk was used."
        raise Unavailable(_problem(request, error)) from None
    wanted = request.wanted(file.rfilename for file in info.siblings)
    folder = _on_disk(request._replace(revision=info.sha), [])
    if folder and wanted and all((folder / name).is_file() for name in wanted):
        return folder, ""
    hub.utils.disable_progress_bars()
    progress(f"downloading {request.name}")
    store, started = Path(hub.constants.HF_HUB_CACHE), time.monotonic()
    before, keys = size_of(store), {"revision": request.revision, "allow_patterns": wanted}
    with ThreadPool(1) as pool:  # Its thread does not hold up an interrupted run.
        download = pool.apply_async(hub.snapshot_download, [request.name], keys)
        while download.wait(5) or not download.ready():  # type: ignore[func-returns-value]
            megabytes = (size_of(store) - before) / 1e6
            progress(f"downloading: {megabytes:,.0f} MB after {time.monotonic() - started:.0f} s")
        try:
            return Path(download.get()), ""
        except Exception as error:
            raise Unavailable(_problem(request, error)) from None


def _whole_copy(request: Request) -> Path | None:
    """`qualify init` leaves a copy without weights, and an interrupted download one with a few."""
    folder = _on_disk(request, [])
    if not (folder and request.weights):
        return folder
    present = request.wanted(files_in(folder))
    shards = [found for name in present if (found := re.search(r"-\d+-of-(\d+)\.", name))]
    has_weights = any(matches(name, WEIGHTS) for name in present)
    whole = has_weights and all(len(shards) >= int(found[1]) for found in shards)
    # Where the library has kept the repository's listing, it checks these against it.
    return (
        _on_disk(request, ["config.json", "*tokenizer*.json", "*processor_config.json"])
        if whole
        else None
    )


def _on_disk(request: Request, needed: list[str]) -> Path | None:
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError):
        keys = {"revision": request.revision, "local_files_only": True, "allow_patterns": needed}
        return Path(snapshot_download(request.name, **keys))
    return None


def _status(error: Exception) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _problem(request: Request, error: Exception) -> str:
    if type(error).__name__ == "RevisionNotFoundError":
        advice = "Correct `revision` in the entry or, for a base model, in adapter_config.json."
        return f"The hub has no revision {request.revision!r}. {advice}"
    if type(error).__name__ == "GatedRepoError":
        return "It is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
    if (status := _status(error)) in (401, 403, 404):
        return (
            f"There is no such folder, and the hub answers {status}. Check the spelling; "
            "for a private or gated model, run `hf auth login` or set HF_TOKEN."
        )
    return (
        f"The hub cannot be reached ({brief(error)[:120]}), and there is no whole copy on disk. "
        "Check the network, or give a folder."
    )
