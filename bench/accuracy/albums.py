"""The sizes of the folders that are cut from CIFAR-100."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

KNOWN_CLASSES = 6


@dataclass(frozen=True)
class Album:
    labelled: int
    """Images of each known class with a label."""
    known: int
    """Images of each known class in the pile."""
    novel: tuple[int, ...]
    copies: int = 1
    """Crops of each image. CIFAR-100 has too few images to fill a large album otherwise."""

    def classes(self, source: Path, rng: np.random.Generator) -> list[tuple[list[Path], list[Path]]]:
        """The labelled and the unlabelled pictures of each class that is drawn."""
        folders = sorted(source.iterdir())
        chosen = (sorted(folders[index].iterdir()) for index in rng.permutation(len(folders)))
        counts = [(self.labelled, self.known)] * KNOWN_CLASSES + [(0, size) for size in self.novel]
        return [
            (paths[:first], paths[first : first + rest]) for (first, rest), paths in zip(counts, chosen, strict=False)
        ]


_SIZES = 240, 160, 120, 80, 60, 50, 40
ALBUMS = {"usual": Album(60, 30, _SIZES), "tenfold": Album(60, 30, _SIZES, 10), "tiny": Album(5, 2, (16, 12, 10))}
