"""A data set as one mapped safetensors file. docs/imagenet.md describes its tensors."""

import hashlib
import json
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from comex_fast.data.decoding.probing import Kind, digest_of
from comex_fast.data.file_names import unpack_names
from comex_fast.errors import InputError

FORMAT = 1
CONTENT_START = 4096
"""The header is padded to this length, so that the pictures can be written before it is known."""
RECORD = np.dtype([("end", "<i8"), ("digest", "<i8"), ("size", "<i4", 2), ("kind", "<i8")])
"""Of each picture: where its bytes end, their digest, its width and height, and its `Kind`."""
TRAIN, TEST, LOOSE = "train", "test", "loose"
_MARK = "comex-fast pack"


class Tables(NamedTuple):
    """All but the pictures, each as uint8."""

    records: np.ndarray
    names: np.ndarray
    """Each picture's path from the data set's folder."""
    groups: np.ndarray
    """JSON: the part, the class and the number of pictures of each run of rows."""
    reasons: np.ndarray
    """Why each damaged picture could not be read."""

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for table in self:
            digest.update(table.data)
        return digest.hexdigest()


class Pack:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "np") as file:
                facts = file.metadata() or {}
                if facts.get(_MARK) != str(FORMAT):
                    raise InputError(f"{path} is not a pack that this comex-fast can read; make one with `pack`")
                tables = Tables(*map(file.get_tensor, Tables._fields))
                shape = file.get_slice("content").get_shape()
        except SafetensorError as error:
            raise self._damaged(f"it is cut short, or is no pack ({error})") from error
        if tables.checksum() != facts.get("checksum"):
            raise self._damaged("its tables have changed")
        self.records, self.names = tables.records.view(RECORD), unpack_names(tables.names)
        self.groups: list[tuple[str, str, int]] = json.loads(tables.groups.tobytes())
        damaged = np.flatnonzero(self.records["kind"] == Kind.DAMAGED).tolist()
        self.reasons = dict(zip([self.names[row] for row in damaged], unpack_names(tables.reasons), strict=True))
        self._bounds = np.append(0, self.records["end"])
        # safetensors would copy it, or map it writably, which Linux refuses for a file larger than memory.
        self._bytes = np.memmap(path, np.uint8, "r", CONTENT_START, int(np.prod(shape))).view(np.ndarray)
        self.pixels = self._bytes.reshape(shape) if len(shape) == 4 else None
        """[n, S, S, 3], if it holds raw pixels. Call `check` on the rows that are taken from it."""
        self._is_checked, self._is_shrunk = np.zeros(len(self.records), bool), facts.get("shrunk")

    @property
    def side(self) -> int:
        """The longest of its pictures' shorter sides. Packing their files with this `--size` gives the same bytes."""
        return int(self.records["size"].min(1).max())

    @property
    def is_shrunk(self) -> bool:
        """Whether its pictures are smaller than their files. Release 0.2 did not note that, so there it is inferred."""
        if self._is_shrunk is not None or self.pixels is not None:
            return self._is_shrunk != "no"
        sizes = self.records["size"][self.records["size"].min(1) == self.side]
        return 2 * len(sizes) > len(self.records) and len(np.unique(sizes, axis=0)) > 2

    @property
    def readable_names(self) -> set[str]:
        return {self.names[row] for row in np.flatnonzero(self.records["kind"] != Kind.DAMAGED).tolist()}

    def contents(self, rows: np.ndarray) -> list[np.ndarray]:
        """These pictures' bytes, without a copy."""
        self.check(rows)
        return self._contents(rows)

    def check(self, rows: np.ndarray) -> None:
        """Each picture is compared with its digest when it is first used, so that start-up need not read them all."""
        rows = rows[~self._is_checked[rows]]
        for row, content in zip(rows.tolist(), self._contents(rows), strict=True):
            if digest_of(content.data) != self.records["digest"][row]:
                raise self._damaged(f"the bytes of {self.names[row]} have changed")
        self._is_checked[rows] = True

    def _contents(self, rows: np.ndarray) -> list[np.ndarray]:
        bounds = zip(self._bounds[rows].tolist(), self._bounds[rows + 1].tolist(), strict=True)
        return [self._bytes[start:end] for start, end in bounds]

    def _damaged(self, fault: str) -> InputError:
        return InputError(f"{self.path} is damaged: {fault}. Copy it or pack it again")


def is_pack(path: Path) -> bool:
    """Whether `pack` wrote it, even if it has been cut since."""
    with path.open("rb") as file:
        return f'{{"__metadata__": {{"{_MARK}"'.encode() in file.read(64)


def finish(file: IO[bytes], tables: Tables, side: int | None, is_shrunk: bool) -> None:
    """Add the tables after the pictures, at the file's position, and then the header. `side` is that of raw pixels."""
    length = file.tell() - CONTENT_START
    shapes = {"content": [length] if side is None else [length // (3 * side * side), side, side, 3]}
    facts = {_MARK: str(FORMAT), "checksum": tables.checksum(), "shrunk": "yes" if is_shrunk else "no"}
    header: dict[str, object] = {"__metadata__": facts}
    start = 0
    for name, shape in (shapes | {name: [len(table)] for name, table in tables._asdict().items()}).items():
        end = start + int(np.prod(shape))
        header[name], start = {"dtype": "U8", "shape": shape, "data_offsets": [start, end]}, end
    file.writelines(table.data for table in tables)
    file.truncate()
    file.seek(0)
    file.write((CONTENT_START - 8).to_bytes(8, "little") + json.dumps(header).encode().ljust(CONTENT_START - 8))
