"""The packages, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for name in "comex_fast", "kernels":
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.glob("[!.]*")):
        shutil.copy(file, copy)
    for command in ["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]:
        run("git", *command, cwd=copy)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=copy)
    return {
        "wheel": next(copy.glob("dist/*.whl")),
        "sdist": next(copy.glob("dist/*.gz")),
        "git": f"git+{copy.as_uri()}",
    }


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_copy_trains_the_default(kind, sources, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, sources[kind])
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "comex_fast",
        "comex_kernels",
    }
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    code = "import comex_fast, comex_kernels; print(comex_fast.__file__, comex_kernels.__file__)"
    assert run(sys.executable, "-c", code, **outside).count(str(site)) == 2
    assert "task-agnostic" in run(site / "bin/comex-fast", **outside)
    assert (tmp_path / "runs/digits-seed0/report.html").exists() and (
        site / "comex_fast/data/imagenet_splits.csv"
    ).exists()
