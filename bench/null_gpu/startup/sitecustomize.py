"""Python imports this at start-up under `null_gpu.environment`, so that every child process gets the stand-ins too."""

import os
import traceback

try:
    from bench.null_gpu import decoders, has_no_values, libraries, values

    decoders.install()
    (libraries if has_no_values() else values).install()
except Exception:  # Python would print one line and go on without them.
    traceback.print_exc()
    os._exit(1)
