"""What each stage of `bench.gpu_check` runs. A stage's parts are Python processes that run side by side."""

from pathlib import Path
from typing import NamedTuple

_PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
_KERNEL_TESTS = "sinkhorn queue_aggregate cosine_logits swapped_cross_entropy class_attention ops image_ops layer_ops"
# What the null GPU can compute in a few minutes.
_SHORT_RUN = "--train-per-class 8 --test-per-class 2 --batch-size 16 --pretrain-epochs 1 --epochs 2 --backend torch"
NAMES = ("step", "tests", "cifar10", "fast", "profile", "ops", "ladder", "loading")


class Part(NamedTuple):
    arguments: list[str]
    result: Path | None = None
    """A JSON file that it writes."""
    needs_values: bool = False
    """Which mode of the null GPU it can be rehearsed in."""


class Inputs(NamedTuple):
    scratch: Path
    jpegs: Path | None
    cifar10: Path | None
    run: Path
    """The folder of the CIFAR-10 run. It is kept, so that the stage resumes it."""
    is_null: bool


def parts_of(stage: str, inputs: Inputs) -> dict[str, Part] | str:
    """The stage's parts by name, or the reason that it is skipped."""
    result = inputs.scratch / f"{stage}.json"
    jpegs = ["--jpegs", str(inputs.jpegs)] if inputs.jpegs else []

    def benchmarks(*options: str) -> dict[str, Part]:
        return {"benchmarks": Part([*_PYTEST, *options, *jpegs, f"--benchmark-json={result}"], result)}

    match stage:
        case "step":
            return benchmarks("bench/timed/bench_imagenet.py", "-k", "not fast_recipe")
        case "fast":
            return benchmarks("bench/timed/bench_imagenet.py", "-k", "fast_recipe")
        case "tests":
            return _tests(inputs.is_null)
        case "ops":
            return benchmarks("bench", "-k", "not bench_step and not bench_imagenet")
        case "profile":
            return {"profile": Part(["-m", "bench.profile_step", "--out", str(result)], result)}
        case "cifar10" if inputs.cifar10:
            train = [
                "-m",
                "comex_fast",
                "train",
                "--preset",
                "cifar10",
                "--recipe",
                "fast",
                "--data-dir",
                str(inputs.cifar10),
            ]
            train += ["--out", str(inputs.run), *(_SHORT_RUN.split() if inputs.is_null else [])]
            return {"training": Part(train, inputs.run / "metrics.json", needs_values=True)}
        case "ladder":
            return benchmarks("bench/timed/bench_step.py")
        case "loading" if inputs.jpegs:
            return {"rounds": Part(["-m", "bench.loading", str(inputs.jpegs), "--out", str(result)], result)}
    return "it needs --cifar10" if stage == "cifar10" else "it needs --jpegs"


def _tests(is_null: bool) -> dict[str, Part]:
    slow_too = [] if is_null else ["-m", ""]
    # With values, the null GPU neither compiles nor takes fake tensors, and the whole runs cover its graphs.
    step_tests = ["-k", "loss_scale or faulty"] if is_null else []
    commands = {name: [*_PYTEST, *slow_too, f"tests/kernels/test_{name}.py"] for name in _KERNEL_TESTS.split()}
    commands |= {
        "parity": [*_PYTEST, "tests/test_official_parity.py"],
        "encoder": [*_PYTEST, "tests/encoders/test_encoders.py"],
        "step": [*_PYTEST, *step_tests, "tests/training/test_step.py"],
        "loaders": [*_PYTEST, "tests/data/test_loaders.py"],
        "whole runs": [*_PYTEST, "tests/cuda"],
        "doctor": ["-m", "comex_fast", "doctor"],
    }
    return {name: Part(command, needs_values=True) for name, command in commands.items()}
