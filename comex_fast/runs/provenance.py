"""What made a run: the command, the packages' versions, and the commit where comex-fast runs from a checkout."""

import shlex
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

_PACKAGES = ["comex-fast", "torch", "torchvision", "triton", "numpy", "pillow", "timm", "transformers"]
_PACKAGES += ["nvidia-dali-cuda120", "nvidia-dali-cuda130"]
_CHECKOUT = Path(__file__).parent.parent.parent


def provenance() -> dict[str, Any]:
    return {"command": shlex.join(sys.argv), "commit": _commit(), "versions": package_versions()}


def package_versions() -> dict[str, str]:
    return {name: package.version for name in sorted(_PACKAGES) for package in list(distributions(name=name))[:1]}


def _commit() -> str | None:
    if not ((_CHECKOUT / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "-C", str(_CHECKOUT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
