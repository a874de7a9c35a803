"""`python -m bench.null_gpu [--values] ARGUMENTS` runs `python ARGUMENTS` on the null GPU."""

import os
import sys

from bench.null_gpu import environment, why_unavailable

if reason := why_unavailable():
    sys.exit(f"The null GPU cannot run: {reason}")
with_values = sys.argv[1:2] == ["--values"]
os.execve(sys.executable, [sys.executable, *sys.argv[1 + with_values :]], environment(with_values))
