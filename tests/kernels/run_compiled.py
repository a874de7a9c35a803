"""Runs the compiler's own IR of every kernel on the CPU, with ttsem, and compares the results with torch's.

Unlike Triton's interpreter, this has real bfloat16, and it finds races between programs. It is a program of its own,
because the interpreter and the compiler cannot share a process:

    python tests/kernels/run_compiled.py cosine_logits norm_relu
"""

import sys

import numpy as np
import torch
from ttsem import sanitize

from comex_fast import preset
from comex_fast.encoders.from_scratch import resnet18
from comex_fast.machine.runtime import Runtime
from comex_fast.training import kernel_check
from comex_fast.training.op_calls import Call, encoder_calls
from comex_kernels import backends
from comex_kernels.fused import crops

RUNTIME = Runtime(torch.device("cpu"), "bf16", "triton", "torch", compile=False, cuda_graph=False, workers=1)
EVERY_COLOUR = dict.fromkeys(["jitter_prob", "grey_prob", "blur_prob", "solarise_prob", "equalise_prob"], 0.5)


def head_calls():
    """In bfloat16, at sizes that end inside a tile and that take several programs."""

    def units(*shape):
        return torch.nn.functional.normalize(torch.randn(shape), dim=-1).bfloat16().requires_grad_()

    def shares(*shape):
        return (2 * torch.randn(shape)).softmax(-1)

    queue = units(2, 70, 40), units(2, 90, 40).detach(), shares(2, 90, 9)
    tables = units(2, 37, 6), units(2, 2, 37, 9), torch.randint(6, (20,)), shares(2, 2, 17, 9).requires_grad_(), 6
    return [
        *(Call("sinkhorn", (units(*shape).detach(),), {}) for shape in [(2, 37, 9), (150, 200), (1100, 20)]),
        Call("queue_aggregate", queue, {"targets": shares(2, 70, 9), "sharp": 0.5}),
        Call("queue_aggregate", (units(70, 270).float(), units(40, 270).detach(), shares(40, 170)), {}),
        Call("cosine_logits", (units(2, 70, 40), units(2, 19, 40)), {}),
        Call("cosine_logits", (units(150, 40).float(), units(19, 40).float()), {}),
        *(Call("sinkhorn", (shares(rows, 9), 0.05, 5), {"start": torch.randn(9)}) for rows in (37, 600)),
        Call("swapped_cross_entropy", (*tables[:3], shares(17, 9), 6), {"label_smoothing": 0.2}),
        Call("class_attention", (units(3, 6, 40), torch.randn(4, 37, 40).half(), torch.tensor([3, 0, 3])), {}),
        Call("swapped_cross_entropy", tables, {}),
    ]


def faults_of(name):
    if heads := [call for call in head_calls() if call.name == name]:
        return kernel_check.method_faults({name: heads})
    config = preset("imagenet-a", image_size=20, treat_as_large=True, **EVERY_COLOUR)
    if name == "resized_crops":
        return crop_faults()
    calls = encoder_calls(resnet18(config.preprocessing).channels_last(), config.augmentation, 5, RUNTIME)
    return kernel_check.encoder_faults({name: calls[name][:1]})


def crop_faults():
    """The kernel gets its pictures as addresses in a table. ttsem knows only arguments, so one tensor holds both."""
    memory, launch = torch.zeros(2000, dtype=torch.int64), crops.launch
    picture = memory.view(torch.uint8)[-41 * 50 * 3 :].view(41, 50, 3).random_(256).permute(2, 0, 1)

    def with_the_picture(kernel, programs, regions, *rest, **options):
        memory[: regions.numel()] = regions.flatten()
        launch(kernel, programs, memory, *rest, **options)

    crops.launch = with_the_picture
    call = Call("resized_crops", ([picture], np.array([[[1, 2, 50, 41]], [[19, 0, 0, 17]]]), 35, "bicubic"), {})
    return kernel_check._faults({call.name: [call]}, kernel_check._compare_levels, None)


def main(names):
    torch.manual_seed(0)
    torch.cuda.get_device_capability = lambda _: (9, 0)
    backends.why_not_triton = lambda _: None
    faults = {}
    with sanitize.session(cc=90, cuda_is_cpu=False) as session:
        for name in names:
            before = session.launches
            faults |= faults_of(name)
            assert faults or session.launches > before, f"{name} launched nothing"
    assert not session.races_unchecked
    return "\n".join(f"{name} {fault}" for name, fault in faults.items()) or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
