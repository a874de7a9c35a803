import pytest
import torch

tile_table = pytest.importorskip("comex_kernels.fused.tile_table")


@pytest.mark.parametrize(
    ("generation", "rows", "rows_in_a_part"), [(90, 512, 128), (90, 3000, 256), (90, 10**6, 128), (80, 5120, 128)]
)
def test_a_tiling_is_the_nearest_shapes_or_else_the_first(generation, rows, rows_in_a_part, monkeypatch):
    monkeypatch.setattr(tile_table, "architecture", lambda _: generation)
    candidates = [(128, 64, 64, 32), (256, 64, 128, 32)]
    assert tile_table.choose("cosine_logits", (4, rows, 200, 256), candidates, torch.ones(1))[0] == rows_in_a_part


def test_each_row_of_the_table_is_a_candidate_at_its_shape(monkeypatch):
    from bench import tiles
    from comex_kernels.fused import cosine, cross_entropy, launch, queue, sinkhorn_knopp

    for module in cosine, cross_entropy, queue, sinkhorn_knopp:
        monkeypatch.setattr(module, "launch", lambda *_, **__: None)
    for module in launch, tile_table:
        monkeypatch.setattr(module, "architecture", lambda _: 90)
    offered = {choice for work in tiles.workloads() for choice in tiles.choices(work)}
    assert {entry for entry in tile_table.entries() if entry.generation == "sm_90"} <= offered
