"""Imports run one way, as docs/architecture.md draws them."""

import ast
import graphlib
import re
import subprocess
import sys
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
    "methods",
    "runs",
    "training",
    "inference",
    "evaluation",
    "report",
    "review",
    "jobs",
]
MUST_NOT_IMPORT = {
    "discovery": "machine data config io",
    "encoders": "data discovery io",
    "methods": "io",
    "inference": "training",
    "evaluation": "training",
    "report": "training",
    "review": "training report",
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def imported(folder):
    return [name for path in folder.rglob("*.py") for name in imported_by(path)]


def test_every_package_has_its_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == {*LAYERS, "io", "settings"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_nothing_above_it(layer):
    above = [*LAYERS[LAYERS.index(layer) + 1 :], "api", "cli", *MUST_NOT_IMPORT.get(layer, "").split()]
    forbidden = ("bench", *(f"comex_fast.{name}" for name in above))
    assert [name for name in imported(PACKAGE / layer) if name.startswith(forbidden)] == []


def test_the_kernels_stand_alone():
    assert [name for name in imported(PACKAGE.parent / "kernels") if name.startswith(("comex_fast", "bench"))] == []
    assert not (PACKAGE.parent / "kernels/__init__.py").exists()


def imports_by_module():
    """Those under TYPE_CHECKING and inside functions count too."""
    roots = {PACKAGE: PACKAGE.parent, PACKAGE.parent / "bench": PACKAGE.parent}
    roots[PACKAGE.parent / "kernels/comex_kernels"] = PACKAGE.parent / "kernels"
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for folder, root in roots.items()
        for path in folder.rglob("*.py")
    }
    return {
        module: {name if name in files else name.rpartition(".")[0] for name in imported_by(path)} & files.keys()
        for module, path in files.items()
    }


def test_there_is_no_circle_of_imports():
    graph = imports_by_module()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 200


def test_only_the_methods_package_names_a_method():
    names = re.compile(r"""["'](comex|uno|simgcd)["']|\b(Uno|SimGcd|StoredTargets|ExpertLoss)\b|ComEx\(""")
    others = [path for path in PACKAGE.rglob("*.py") if "methods" not in path.relative_to(PACKAGE).parts]
    assert [path.name for path in others if names.search(path.read_text(encoding="utf-8"))] == []


def test_the_settings_are_few_and_load_no_torch():
    code = "import sys, comex_fast; assert len(comex_fast.Config().settings()) < 90 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=PACKAGE.parent)
