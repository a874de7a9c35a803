"""Imports run one way, as docs/architecture.md draws them."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "comex_fast"
MUST_NOT_IMPORT = {
    "method": "data training results jobs cli api files run_folder hub",
    "data": "method training results jobs cli api",
    "training": "results jobs cli api",
    "results": "training jobs cli api",
    "jobs": "cli api",
}


def imported(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("layer", MUST_NOT_IMPORT)
def test_a_layer_imports_nothing_above_it(layer):
    forbidden = ("bench", *(f"comex_fast.{name}" for name in MUST_NOT_IMPORT[layer].split()))
    assert [name for name in imported(PACKAGE / layer) if name.startswith(forbidden)] == []


def test_the_kernels_stand_alone():
    assert [name for name in imported(PACKAGE.parent / "kernels") if name.startswith(("comex_fast", "bench"))] == []
    assert not (PACKAGE.parent / "kernels/__init__.py").exists()
