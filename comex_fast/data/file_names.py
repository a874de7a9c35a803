"""What the name of a file or folder says about it, and how names are stored."""

import os
import re
from contextlib import suppress

import numpy as np

_PICTURES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".avif", ".heic", ".heif", ".hif"),
)
# Most of these are TIFF files, of which Pillow would show the thumbnail or the undeveloped mosaic.
_RAW = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw"),
    *(".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
)
# Notes, labels and the sidecars of photo programs.
_NOTES = (".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".xmp", ".aae", ".ini", ".db")
_SYSTEM_FOLDERS = {
    *("__macosx", "@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@sharesnap", "lost+found"),
    *("$recycle.bin", "recycler", "system volume information", "network trash folder", "temporary items"),
}
# Of Apple's libraries, all but the originals. Of Lightroom, Capture One and QNAP, the caches.
_PREVIEWS = re.compile(
    r".*/([^/]*\.(photoslibrary|photolibrary|aplibrary|migratedphotolibrary)/(?!(originals|masters)$)[^/]*"
    r"|[^/]*\.(lrdata|lrprev|lrcat-data)|(captureone|[^/]*\.cocatalog)/cache|@__thumb)"
)
_MAY_BE_PREVIEWS = re.compile(r"_?(thumbs?|thumbnails?|previews?)")


def is_picture_name(name: str) -> bool:
    return not name.startswith(".") and name.lower().endswith(_PICTURES)


def is_raw_name(name: str) -> bool:
    return name.lower().endswith(_RAW)


def is_listed_file(name: str) -> bool:
    """Whether the file is either used or reported. Only hidden files and notes are passed over."""
    return not name.startswith(".") and not name.lower().endswith(_NOTES)


def is_listed_folder(name: str) -> bool:
    """False for the bins, snapshots and thumbnails that systems, archivers and notebooks leave behind."""
    return not name.startswith(".") and name.lower() not in _SYSTEM_FOLDERS


def holds_previews(folder: str, beside: list[str]) -> bool:
    """Whether a program keeps small copies of photos there. `beside` are the names of the files next to the folder."""
    if _PREVIEWS.fullmatch(folder.lower().replace(os.sep, "/")):
        return True
    if not _MAY_BE_PREVIEWS.fullmatch(folder.lower().rpartition(os.sep)[2]):
        return False
    # Photos of thumbs are photos too, so such a folder must also repeat the names of those beside it.
    stems, own = {name.partition(".")[0] for name in beside}, list[str]()
    with suppress(OSError):
        own = os.listdir(folder)  # noqa: PTH208
    return 2 * sum(name.partition(".")[0] in stems for name in own) > len(own)


def pack_names(names: list[str]) -> np.ndarray:
    return np.frombuffer(os.fsencode("".join(name + "\0" for name in names)), np.uint8)


def unpack_names(packed: np.ndarray) -> list[str]:
    return os.fsdecode(packed.tobytes()).split("\0")[:-1]
