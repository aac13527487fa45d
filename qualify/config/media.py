"""Which files are recordings and pictures, and whether the built-in tasks can read one."""

import re
from pathlib import Path

from qualify.config.sample_file import SampleError
from qualify.errors import brief, raise_if_the_machines_fault
from qualify.tasks._shared.audio import check_audio
from qualify.tasks._shared.images import check_picture

_AUDIO = re.compile(r"\.(wav|flac|ogg|oga|opus|mp3|aiff?)", re.I)
_PICTURE = re.compile(r"\.(png|jpe?g|jpe|jfif|bmp|webp|tiff?|gif|avif|jp2|p[bgp]m)", re.I)
_UNREAD = re.compile(r"\.(m4a|aac|wma|amr|hei[cf]|jxl|dng|cr[23]|nef|arw)", re.I)


def is_audio(path: Path) -> bool:
    return bool(_AUDIO.fullmatch(path.suffix))


def is_media(path: Path) -> bool:
    """Return whether the suffix is a recording's or a picture's, even one that is not read."""
    return any(pattern.fullmatch(path.suffix) for pattern in (_AUDIO, _PICTURE, _UNREAD))


def require_known_format(path: Path) -> None:
    """Raise `SampleError` for a recording or a picture in a format that is not read."""
    if _UNREAD.fullmatch(path.suffix):
        raise SampleError("is in a format that is not read. Convert it to WAV, FLAC, PNG or JPEG.")


def require_readable(path: Path, audio: bool) -> None:
    """Raise `SampleError` unless the file opens as a recording, or else as a picture."""
    require_known_format(path)
    try:
        if audio:
            check_audio(path)
        else:
            check_picture(path)
    except Exception as error:
        raise_if_the_machines_fault(error)
        reason = brief(error).replace(str(path), path.name).rstrip(".")
        kind = "a recording" if audio else "a picture"
        raise SampleError(f"cannot be read as {kind} ({reason}). Mend or remove it.") from None
