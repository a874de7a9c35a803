"""Frozen encoders' features on disk, in SQLite: one record for each encoder, view and image."""

import logging
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

logger = logging.getLogger(__name__)
# Another run holds the lock only while it writes one batch, but clearing a large store takes a while.
_PATIENCE_SECONDS = 600
_SCHEMA = """
    PRAGMA page_size = 32768;
    CREATE TABLE IF NOT EXISTS features (
        encoder INTEGER, view INTEGER, image INTEGER, feature BLOB, PRIMARY KEY (encoder, view, image)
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
        """The digest and the float32 feature of each of these images that has a record."""
        with self._tolerating_failure(), self._connected() as database:
            for start in range(0, len(images), _IMAGES_IN_A_QUERY):
                wanted = images[start : start + _IMAGES_IN_A_QUERY].tolist()
                marks = ",".join("?" * len(wanted))
                query = f"SELECT image, feature FROM features WHERE encoder = ? AND view = ? AND image IN ({marks})"
                for image, feature in database.execute(query, [encoder, view, *wanted]).fetchall():
                    yield image, np.frombuffer(feature, "<f4")

    def write(self, records: Iterable[tuple[Key, np.ndarray]]) -> None:
        rows = [(*key, feature.astype("<f4").tobytes()) for key, feature in records]
        with self._tolerating_failure(), self._connected() as database, database:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", rows)

    def counts(self) -> tuple[int, int, int]:
        """The numbers of records, images and encoders."""
        query = "SELECT count(*), count(DISTINCT image), count(DISTINCT encoder) FROM features"
        if self.path.exists():
            with self._tolerating_failure(), self._connected() as database:
                return database.execute(query).fetchone()
        return 0, 0, 0

    def clear(self) -> None:
        if not self.path.exists():
            return
        try:
            with self._connected() as database:
                database.executescript("DELETE FROM features; VACUUM;")
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot clear {self.path}: {error}") from error
        except sqlite3.DatabaseError:  # It is damaged, so no other run is using it.
            self.path.unlink()

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path, timeout=_PATIENCE_SECONDS)) as database:
            database.executescript(_SCHEMA)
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
