"""Keeps the hashes of large files, such as weights, so that each run need not read them again.

A note holds a file's hash and a checksum of that hash with the file's stamp. It counts only while
the stamp is the same. The stamp includes ctime, which no program can set back.
"""

import os
from pathlib import Path

from qualify.cache.digest import digest, is_settled, stamp_of
from qualify.portable.files import sha256, write_atomic
from qualify.portable.logs import giving_up, log_giving_up

_LARGE = 64 << 20  # In bytes. A smaller file is quick to hash.


def known_hash(file: Path, folder: Path | None) -> str:
    """Return a file's SHA-256. Notes are kept below `folder`, and with None the file is read."""
    stamp = stamp_of(file) or (0, 0, 0)
    size, ctime, mtime = stamp[:3]
    # On Windows ctime is the time of creation, and some file systems only copy mtime to it.
    is_trusted = os.name == "posix" and ctime != mtime and is_settled(stamp)
    if folder is None or size < _LARGE or not is_trusted:
        return sha256(file)
    note = folder / "hashes" / digest(str(file.resolve()))
    try:
        checksum, noted_hash = note.read_text().split()
        if checksum == digest(stamp, noted_hash):
            return noted_hash
    except FileNotFoundError:
        pass  # The file has not been hashed before.
    except (OSError, ValueError) as error:
        log_giving_up("reading the cached hash", error)
    file_hash = sha256(file)
    with giving_up("caching a file's hash", OSError):
        write_atomic(note, f"{digest(stamp, file_hash)} {file_hash}".encode())
    return file_hash
