"""Imports run one way, as docs/architecture.md draws them."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "comex_fast"
# A layer may import those before it.
LAYERS = [
    "machine",
    "data",
    "discovery",
    "encoders",
    "features",
    "method",
    "runs",
    "training",
    "inference",
    "evaluation",
    "report",
    "review",
    "jobs",
]
MUST_NOT_IMPORT = {
    "discovery": "machine data config files",
    "encoders": "machine data discovery files",
    "method": "machine data features files",
    "inference": "training",
    "evaluation": "training",
    "report": "training",
    "review": "training report",
}


def imported(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (prefix + alias.name for alias in node.names)


def test_every_package_has_its_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == {*LAYERS}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_nothing_above_it(layer):
    above = [*LAYERS[LAYERS.index(layer) + 1 :], "api", "cli", *MUST_NOT_IMPORT.get(layer, "").split()]
    forbidden = ("bench", *(f"comex_fast.{name}" for name in above))
    assert [name for name in imported(PACKAGE / layer) if name.startswith(forbidden)] == []


def test_the_kernels_stand_alone():
    assert [name for name in imported(PACKAGE.parent / "kernels") if name.startswith(("comex_fast", "bench"))] == []
    assert not (PACKAGE.parent / "kernels/__init__.py").exists()
