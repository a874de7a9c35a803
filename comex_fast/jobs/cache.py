"""`cache`: what the cache folder holds, and emptying it."""

from pathlib import Path

from comex_fast.data.finding.index import index_place
from comex_fast.features import token_store
from comex_fast.features.store import FeatureStore
from comex_fast.training import verdicts

# Only these are ever deleted, whatever else the folder holds.
_DIGEST = "[0-9a-f]" * 32
_DIGEST_NAME = f"{_DIGEST}*.safetensors"


def describe_cache(folder: Path) -> str:
    store = FeatureStore(folder)
    records, images, encoders = store.counts()
    megabytes = sum(path.stat().st_size for path in [store.path, *_other_files(folder)] if path.exists()) / 1e6
    return f"{folder}: {megabytes:,.1f} MB; {records:,} features of {images:,} images by {encoders:,} encoders"


def clear_cache(folder: Path) -> None:
    FeatureStore(folder).clear()
    for path in _other_files(folder):
        path.unlink(missing_ok=True)


def _other_files(folder: Path) -> list[Path]:
    """The file indexes, the stored tokens, the kernels' verdicts, and any features that the first release left."""
    tokens = [path for end in ("ids", "bin") for path in (folder / token_store.FOLDER).glob(f"{_DIGEST}.{end}")]
    passed = (folder / verdicts.FOLDER).glob(_DIGEST)
    return [*index_place(folder).glob(_DIGEST_NAME), *tokens, *passed, *(folder / "features").glob(_DIGEST_NAME)]
