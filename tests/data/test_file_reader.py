from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from comex_fast.data.decoding import file_reader
from comex_fast.data.loading_lock import own_turn, waiting


@pytest.mark.parametrize("grace", [1e9, -1e9], ids=["in this thread", "in the pool"])
def test_files_of_any_size_come_back_whole_and_in_order(grace, tmp_path, monkeypatch):
    monkeypatch.setattr(file_reader, "_FIRST_BYTES", 16)
    monkeypatch.setattr(file_reader, "_GRACE_SECONDS", grace)
    rng = np.random.default_rng(0)
    contents = {str(tmp_path / str(length)): rng.bytes(length) for length in (16, 0, 1, 15, 17, 300, 31, 32)}
    for content in contents.values():
        (tmp_path / str(len(content))).write_bytes(content)
    contents |= {str(tmp_path / "missing"): None, str(tmp_path): None}

    with ThreadPoolExecutor(3) as pool:
        reader = file_reader.FileReader(pool, 3)
        for count in (10, 0, 1, 7, 10):
            paths = rng.permutation(list(contents))[:count].tolist()
            read = [None if content is None else content.tobytes() for content in reader.read(paths)]
            assert read == [contents[path] for path in paths]


def test_memory_is_reused_by_a_thread_and_never_shared_with_another(tmp_path, monkeypatch):
    monkeypatch.setattr(file_reader, "_GRACE_SECONDS", 1e9)
    (tmp_path / "file").write_bytes(b"content")
    paths = [str(tmp_path / "file")]
    with ThreadPoolExecutor(1) as pool:
        reader = file_reader.FileReader(pool, 1)
        (first,), (second,), (elsewhere,) = (
            reader.read(paths),
            reader.read(paths),
            pool.submit(reader.read, paths).result(),
        )
    assert np.shares_memory(first, second)
    assert not np.shares_memory(first, elsewhere)


def test_loads_overlap_where_they_wait_and_a_failed_one_gives_up_its_turn():
    both_waiting = Barrier(2, timeout=60)

    def load():
        with own_turn(), waiting():
            both_waiting.wait()
            raise OSError("the disk")

    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            futures = [pool.submit(load) for _ in range(2)]
            assert [str(future.exception(60)) for future in futures] == ["the disk"] * 2
