"""The files that go to the device: the model, its cases and replay.pyz."""

import io
import os
import zipfile
from dataclasses import asdict
from pathlib import Path

from qualify import portable
from qualify.cache.known_hashes import known_hash
from qualify.evidence import Answers, BundleFile, FileUnderTest, Gap
from qualify.portable.files import ANSWERS, FORMAT, hash_folder, sha256, write_atomic, write_json
from qualify.portable.replay.plan import SavedCase
from qualify.report.ledger import Ledger
from qualify.report.ownership import holds_own_input


def write_bundle(ledger: Ledger) -> dict[str, str]:
    """Write the files and return their hashes. Nothing moves in until all of it is staged."""
    folder, staging = ledger.folder, ledger.staging
    hashes = _stage_model(ledger)
    cases = ledger.evidence.all(SavedCase)
    answers = ledger.evidence.last(Answers)
    if answers and (answers.rows or answers.marks):
        rows = list(map(asdict, answers.rows))
        more = {"marks": answers.marks, "labels": answers.labels, "normaliser": answers.normaliser}
        write_json(staging / ANSWERS, {"format": FORMAT, "answers": rows} | more)
        hashes[ANSWERS] = sha256(staging / ANSWERS)
    if cases:
        write_atomic(staging / "replay.pyz", replay_archive())
        others = [file.name for file in ledger.evidence.all(BundleFile)]
        for name in (*sorted(case.file for case in cases), *others, "replay.pyz"):
            # A test that runs late has the bundle written again, and its cases are then in place.
            hashes[name] = sha256((staging if (staging / name).exists() else folder) / name)
    for name in hashes:
        if (staging / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(staging / name, folder / name)
    return hashes


def _stage_model(ledger: Ledger) -> dict[str, str]:
    """The hashes of the model's files. One that is not what was tested leaves a gap instead."""
    folder = ledger.folder / "model"
    file = ledger.evidence.last(FileUnderTest)
    tested, sources = (file.hashes, file.sources) if file else ({}, {})
    hashes = {}
    for name, digest in tested.items():
        source, target = Path(sources[name]), folder / name
        if target.exists():
            # The copy must be right, and the user's own file must not have moved on either.
            copies = {target, source} if ledger.entry.onnx else {target}
            intact = all(copy.is_file() and sha256(copy) == digest for copy in copies)
        else:
            hash_now = source.is_file() and known_hash(source, ledger.hash_notes)
            intact = hash_now == digest and ledger.copies[name].result() == digest
        if intact:
            hashes[f"model/{name}"] = digest
        else:
            ledger.add(Gap(f"{source} changed while it was being tested"))
    if holds_own_input(ledger.entry, ledger.folder):
        hashes = {f"model/{name}": digest for name, digest in hash_folder(folder).items()} | hashes
    return hashes


def replay_archive() -> bytes:
    """The portable package as a zip application. It has no dates, so its hash is stable."""
    root = Path(portable.__file__).parent
    sources = sorted(root.rglob("*.py"))
    files = {f"qualify_device/{p.relative_to(root).as_posix()}": p.read_bytes() for p in sources}
    files["__main__.py"] = (
        b"from qualify_device.replay.main import main\nraise SystemExit(main())\n"
    )
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return stream.getvalue()
