"""Frozen encoders' features on disk, in SQLite: one record for each encoder, view and image."""

import logging
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from comex_fast.io.cache_folder import make_private

logger = logging.getLogger(__name__)
# Another run holds the lock only while it writes one batch, so a longer wait is worth a word.
_QUIET_SECONDS, _PATIENCE_SECONDS = 3, 60
# Release 0.1 has a table `features`, whose records have no checksum.
_SCHEMA = """
    PRAGMA page_size = 32768;
    CREATE TABLE IF NOT EXISTS records (
        encoder INTEGER, view INTEGER, image INTEGER, feature BLOB, checksum INTEGER, PRIMARY KEY (encoder, view, image)
    );
"""
_IMAGES_IN_A_QUERY = 500


class Key(NamedTuple):
    """Each part is a digest."""

    encoder: int
    view: int
    image: int


class FeatureStore:
    """Each write is one transaction, so a kill or a second run leaves only whole records.

    A store that cannot be used is reported once. The run goes on without it, and is only slower.
    """

    def __init__(self, cache_dir: Path) -> None:
        self.path, self.has_failed = cache_dir / "features.sqlite", False

    def read(self, encoder: int, view: int, images: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """The digest and the float32 feature of each of these images that has a sound record."""
        if self.has_failed:  # Where it cannot be locked, each try would wait again.
            return
        with self._tolerating_failure(), self._connected() as database:
            for start in range(0, len(images), _IMAGES_IN_A_QUERY):
                wanted = images[start : start + _IMAGES_IN_A_QUERY].tolist()
                marks = ",".join("?" * len(wanted))
                query = f"SELECT * FROM records WHERE encoder = ? AND view = ? AND image IN ({marks})"
                for *key, feature, checksum in database.execute(query, [encoder, view, *wanted]).fetchall():
                    if isinstance(feature, bytes) and checksum == _checksum(Key(*key), feature):
                        yield Key(*key).image, np.frombuffer(feature, "<f4")

    def write(self, records: Iterable[tuple[Key, np.ndarray]]) -> None:
        contents = [(key, feature.astype("<f4").tobytes()) for key, feature in records]
        rows = [(*key, content, _checksum(key, content)) for key, content in contents]
        if not self.has_failed:
            with self._tolerating_failure(), self._connected() as database, database:
                database.executemany("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?)", rows)

    def counts(self) -> tuple[int, int, int]:
        """The numbers of records, images and encoders."""
        query = "SELECT count(*), count(DISTINCT image), count(DISTINCT encoder) FROM records"
        if self.path.exists():
            with self._tolerating_failure(), self._connected() as database:
                return database.execute(query).fetchone()
        return 0, 0, 0

    def clear(self) -> None:
        """It deletes the file, which unlike a transaction needs no room. Other runs open it anew for each batch."""
        for path in self.path, self.path.with_name(f"{self.path.name}-journal"):
            path.unlink(missing_ok=True)

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        make_private(self.path.parent)
        if not self.path.exists():
            self.path.touch(0o600)
        with closing(sqlite3.connect(self.path, timeout=_QUIET_SECONDS)) as database:
            try:
                database.executescript(f"{_SCHEMA} BEGIN IMMEDIATE; COMMIT;")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    logger.warning("Another process has locked %s; waiting up to %d s", self.path, _PATIENCE_SECONDS)
            database.executescript(f"PRAGMA busy_timeout = {1000 * _PATIENCE_SECONDS}; {_SCHEMA}")
            yield database

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if not self.has_failed:
                advice = "`comex-fast cache --clear` mends a damaged one"
                logger.warning("Going on without the feature store %s: %s. %s", self.path, error, advice)
            self.has_failed = True


def _checksum(key: Key, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(np.array(key, "<i8").tobytes()))
