"""The cache's folder. Its paths and features say what is in a user's photos, so only that user may read them."""

import os
from contextlib import suppress
from pathlib import Path

_OWN_NAMES = ("index", "features", "tokens", "kernels")


def make_private(cache_dir: Path) -> None:
    """Create it, or close it and our parts of it to others. A folder that holds other files too keeps its own mode."""
    cache_dir.mkdir(0o700, parents=True, exist_ok=True)
    entries = list(os.scandir(cache_dir))
    own = [entry for entry in entries if entry.name.partition(".sqlite")[0] in _OWN_NAMES]
    for path in [Path(entry) for entry in own] + [cache_dir] * (len(own) == len(entries)):
        with suppress(OSError):  # Some shares have no modes.
            if (mode := path.stat().st_mode) & 0o077:
                path.chmod(mode & 0o700)
