"""The pipeline that `qualify init --ci` writes."""

import json
import re
import shlex
from importlib import metadata
from pathlib import Path

from qualify.cli.writing import create, render
from qualify.errors import ConfigError

# The first that is free, or that already gates the model.
_PIPELINES = {
    "github": (".github/workflows/qualify.yml", ".github/workflows/qualify-{}.yml"),
    "gitlab": (".gitlab-ci.yml", ".gitlab/qualify.yml", ".gitlab/qualify-{}.yml"),
}
_SECRET_KEY = re.compile(r"(?i)[^=]*(token|pass|pwd|secret|key|sig|credential|auth|jwt)[^=]*=")


def install_source(given: str | None) -> str:
    """Where the pipeline installs qualify from: `given`, or where this copy came from."""
    source = _without_secrets(given or _origin())
    # Both services expand these before any shell sees its quotes.
    if not source.isprintable() or "${{" in source or "$[[" in source:
        problem = "holds a line break, a control character or an expression of the CI service"
        raise ConfigError(f"--install-from: {source!r} {problem}. Give a plain URL or path.")
    return source


def _without_secrets(source: str) -> str:
    """The URL without a password, a user's name or a token, since the pipeline is committed."""
    if re.search(r"://[^/@:\[]*:(?![0-9]*/)[^@]*[/?#][^@]*@", source):
        # Where such a password ends cannot be told, so the URL is not even shown.
        raise ConfigError("--install-from: the URL seems to hold a password. Give it without.")
    clean = re.sub(r"(?i)(?<!ssh)://[^/]*@", "://", source)
    clean = re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", clean)  # ssh needs the user's name.
    if found := re.search(r"://[^?#]*\?([^#]*)", clean):
        query = "&".join(part for part in found[1].split("&") if not _SECRET_KEY.match(part))
        before, after = clean[: found.start(1) - 1], clean[found.end(1) :]
        clean = f"{before}?{query}{after}" if query else before + after
    if clean != source:
        print("note    the URL's credentials were left out; give them to CI as a secret")
    return clean


def write_pipeline(ci: str, name: str, extras: list[str], source: str) -> None:
    """Write the pipeline of the service `ci` for the model `name`, unless one gates it already."""

    def gates_it(path: Path) -> bool:
        return not path.exists() or f"--model {name}\n" in path.read_text(errors="replace")

    places = [Path(place.format(name)) for place in _PIPELINES[ci]]
    path = next(filter(gates_it, places), places[-1])
    if ci == "gitlab" and path != places[0]:
        print(f"note    add `include: {path}` to your .gitlab-ci.yml")
    extra = f"[{','.join(extras)}]" if extras else ""
    is_url = bool(re.match(r"[a-z][a-z+]+://", source))
    url = source.replace("+file:///", "+file://localhost/")  # Older pips demand a host.
    requirement = f"pytest-qualify{extra} @ {url}" if is_url else source + extra
    create(path, render(f"{ci}.yml", name=name, install=shlex.quote(requirement)))
    if "file://" in source or source.startswith("/"):
        print(f"note    CI may not reach {source}; give another place with --install-from")


def _origin() -> str:
    """Where pip installed this copy from."""
    record = metadata.distribution("pytest-qualify").read_text("direct_url.json")
    if not record:
        raise ConfigError("this copy does not record where it came from. Pass --install-from URL.")
    origin = json.loads(record)
    url, vcs = origin["url"], origin.get("vcs_info")
    return f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url
