"""Lists the kernels that take most of imagenet-a's discovery step on this GPU."""

import argparse
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from bench import null_gpu
from bench.timed.feeds import CONFIG
from bench.timed.measure import as_in_training
from bench.timed.steps import auto_step
from comex_fast.io.files import write_json
from comex_fast.io.tables import markdown_table
from comex_fast.machine.runtime import wait_for

_STEPS, _LISTED = 10, 40


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.profile_step", description=__doc__)
    parser.add_argument("--out", type=Path, help="also write the list to this JSON file")
    out = parser.parse_args().out
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    runtime = as_in_training(CONFIG.execution)
    step, batch, _ = auto_step(CONFIG, runtime)
    for _ in range(step.start_up_calls + 5):
        step(batch)
    wait_for(runtime.device)
    # CUDA's profiler needs a real driver.
    activities = [ProfilerActivity.CPU] if null_gpu.is_active() else [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    with profile(activities=activities) as profiler:
        for _ in range(_STEPS):
            step(batch)
        wait_for(runtime.device)

    kernels = [
        {"name": event.key[:120], "calls": event.count / _STEPS, "ms": event.self_device_time_total / 1000 / _STEPS}
        for event in profiler.key_averages()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    kernels.sort(key=lambda kernel: -kernel["ms"])
    if out:
        write_json(out, {"ms_in_kernels": sum(kernel["ms"] for kernel in kernels), "kernels": kernels[:_LISTED]})
    rows = [[kernel["name"], f"{kernel['calls']:g}", f"{kernel['ms']:.3f}"] for kernel in kernels[:_LISTED]]
    print(markdown_table(["Kernel", "Calls a step", "ms a step"], rows))


if __name__ == "__main__":
    main()
