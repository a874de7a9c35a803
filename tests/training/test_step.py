"""The step is one graph, never waits for the device, and means the same however it is accelerated."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import comex_kernels
from comex_fast import InputError, preset
from comex_fast.methods.batch import Rows
from comex_fast.training import cuda_graph, kernel_check
from comex_fast.training.kernel_choice import begin, encoder_checks, method_checks
from comex_fast.training.optimisers import Rates
from comex_fast.training.phases import plan_discovery, plan_pretraining
from comex_fast.training.step import Step
from helpers import needs_triton, tiny, trainer_for
from kernel_cases import assert_close, cosine64
from op_counter import OpCounter

EVERY_COLOUR = dict.fromkeys(["jitter_prob", "grey_prob", "blur_prob", "solarise_prob", "equalise_prob"], 0.5)
SMALLEST = {"num_heads": 1, "batch_size": 8, "queue_size": 8, "noise": 0.0}


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """By default cuDNN rounds float32 to TF32 and may sum in any order."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(kernel_check, "_can_spoil", lambda _: False)  # Another process would not see a planted fault.


def losses(config, steps=4, phase=1, prepare=lambda step: None, rate=0.01):
    with trainer_for(config) as (trainer, task):
        phase = (plan_pretraining, plan_discovery)[phase](task, config, 1)
        step, values = trainer.build_step(phase), []
        prepare(step)
        for index, batch in enumerate(trainer.feed.batches(phase.sampler.draws(0, steps), phase.image_size)):
            step.learning_rate.fill_(rate * (1 + index))
            step.totals.zero_()
            step(batch)
            values.append(float(step.totals[0]))
    return values


@pytest.mark.parametrize("phase", [0, 1], ids=["pretraining", "discovery"])
def test_the_step_is_one_graph_that_is_compiled_once(phase, backend, device, tmp_path):
    config = tiny(tmp_path, **SMALLEST, **EVERY_COLOUR, backend=backend, device=device.type, cuda_graph=False)
    graphs = []

    def count_graphs(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile_it(step):
        torch.compiler.reset()
        step.forward = torch.compile(step.learner, backend=count_graphs, fullgraph=True)

    assert losses(config, 3, phase, compile_it) == pytest.approx(losses(config, 3, phase), rel=1e-3)
    assert len(graphs) == 1


@pytest.mark.parametrize("is_whole", [False, True], ids=["as on this device", "whole, as on a card"])
def test_inductor_gives_the_eager_losses(is_whole, device, tmp_path, monkeypatch):
    if is_whole:
        monkeypatch.setattr("comex_fast.training.step._parts_to_compile", lambda embedder, _: [embedder])
    config = tiny(tmp_path, **SMALLEST, device=device.type, cuda_graph=False)
    assert losses(config.with_settings(compile=True)) == pytest.approx(losses(config), rel=1e-3)


def test_a_cpu_keeps_torch_s_own_batch_norms(tmp_path):
    config = tiny(tmp_path, **SMALLEST, compile=True)
    with trainer_for(config) as (trainer, task):
        step, were_compiled = trainer.build_step(phase := plan_discovery(task, config, 1)), []
        trainer.model.encoder.register_forward_hook(lambda *_: were_compiled.append(torch.compiler.is_compiling()))
        step.experts.register_forward_hook(lambda *_: were_compiled.append(torch.compiler.is_compiling()))
        for batch in trainer.feed.batches(phase.sampler.draws(0, 1), phase.image_size):
            step(batch)
    assert were_compiled == [False, True]


def test_the_compiled_step_s_gradients_are_as_exact_as_the_eager_one_s(device, tmp_path):
    """The experts' logits and losses are float32 under autocast. A caller's own float32 product stays so too."""
    config = tiny(tmp_path, **SMALLEST, device=device.type, precision="bf16", cuda_graph=False)

    class Embedder(torch.nn.Module):
        def forward(self, inputs):
            with torch.autocast(device.type, enabled=False):
                return inputs @ self.weight

    with trainer_for(config.with_settings(compile=True)) as (trainer, task):
        objective = trainer.build_step(plan_pretraining(task, config, 1)).learner.objective
        embedder, prototypes = Embedder(), objective.experts.base_class
        embedder.weight = weight = torch.nn.Parameter(torch.randn(9, prototypes.shape[1], device=device))
        labels, inputs = torch.arange(5, device=device), torch.randn(2, 5, 9, device=device)
        step = Step(embedder, objective, *trainer.machine, Rates(config.schedule, 0.0))
        step([*Rows.unplaced(labels, 0), inputs])
    # At a rate of 0 the weights stay, and the first momenta are the gradients.
    exact = [own.detach().double().requires_grad_() for own in (weight, prototypes)]
    logits = cosine64(inputs.double() @ exact[0], exact[1]).flatten(0, 1) / config.objective.temperature
    gradients = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, labels.repeat(2)), exact)
    for actual, expected in zip(step.momenta, gradients, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(precision, device, tmp_path):
    config, steps = tiny(tmp_path, **SMALLEST | {"batch_size": 32}, device=device.type), []

    def keep_without_skipped_steps(step):
        """The first scale overflows, and the steps that it skips would put the two curves out of line."""
        step.scaler = torch.amp.GradScaler(device.type, init_scale=64.0, enabled=step.scaler.is_enabled())
        steps.append(step)

    # At the usual rate this small model is chaotic, and magnifies any rounding.
    mixed = losses(config.with_settings(precision=precision), 8, prepare=keep_without_skipped_steps, rate=0.001)
    exact = losses(config, 8, rate=0.001)
    assert mixed == pytest.approx(exact, rel=0.02)
    assert exact[-1] < 0.8 * exact[0], "a curve this flat would match one that learns nothing"
    assert steps[0].scaler.is_enabled() == (precision == "fp16")


def test_fp16_survives_the_steps_that_its_first_scale_skips(device, tmp_path):
    steps = []
    losses(tiny(tmp_path, **SMALLEST, device=device.type, precision="fp16"), 12, prepare=steps.append)
    assert all(buffer.isfinite().all() for buffer in steps[0].momenta)
    assert steps[0].momenta[0].any(), "the scaler skipped every step"


def test_the_loss_scale_is_restored(device, tmp_path):
    config = tiny(tmp_path, **SMALLEST, device=device.type, precision="fp16")
    with trainer_for(config) as (trainer, task):
        saved, restored = (trainer.build_step(plan_discovery(task, config, 1)) for _ in range(2))
    saved.scaler.scale(saved.totals)
    saved.scaler.update(new_scale=512.0)
    restored.load_state_dict(saved.state_dict())
    assert restored.scaler.get_scale() == 512


def test_the_step_never_waits_for_the_device(backend, device, tmp_path):
    config = tiny(
        tmp_path, **SMALLEST, **EVERY_COLOUR, backend=backend, device=device.type, cuda_graph=False, precision="bf16"
    )
    with trainer_for(config) as (trainer, task):
        phase = plan_discovery(task, config, 1)
        step, batch = trainer.build_step(phase), next(trainer.feed.batches(phase.sampler.draws(0, 1), phase.image_size))
    with OpCounter() as counter:
        step(batch)
    assert (counter.waits, counter.work["_fused_sgd_"]) == (0, 1)
    # Fake tensors have no values, so this also fails on any shape or branch that depends on one.
    with FakeTensorMode(allow_non_fake_inputs=True) as fake, trainer.machine.runtime.autocast():
        assert step.learner(*map(fake.from_tensor, batch))[0].dtype == torch.float32


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_cuda_graph_gives_the_eager_losses(precision, tmp_path):
    config = tiny(tmp_path, **SMALLEST, device="cuda", precision=precision)
    assert losses(config, 9) == pytest.approx(losses(config.with_settings(cuda_graph=False), 9), rel=1e-2)


def test_a_graph_runs_each_batch_once_and_is_captured_again_for_a_new_shape(monkeypatch):
    """With a stand-in for CUDA: capturing runs nothing, and a replay reads the tensors that were captured."""
    seen, captures = [], []

    class Stream:
        def __init__(self, *_): ...
        def wait_stream(self, _): ...

    def capture(self, update):
        inputs = self.inputs
        captures.append(inputs)
        return SimpleNamespace(replay=lambda: update(inputs), reset=lambda: None)

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: torch.enable_grad())
    monkeypatch.setattr(cuda_graph.Graphed, "_capture", capture)
    graphed = cuda_graph.Graphed(torch.device("cpu"))
    batches = [[number] * (1 + number // 6) for number in range(12)]
    for batch in batches:
        graphed(lambda inputs: seen.append(inputs[0].tolist()), [torch.tensor(batch)])
    assert (seen, len(captures)) == (batches, 2)


def chosen(checks, model, phase, config, machine):
    return begin(checks(model, phase, config, machine), config, machine)()


def as_on_a_gpu(trainer):
    """There, `auto` means Triton."""
    runtime = replace(trainer.machine.runtime, backend="triton")
    return replace(trainer, machine=trainer.machine._replace(runtime=runtime))


@needs_triton
@pytest.mark.parametrize("fault", ["result", "gradient", "build"])
def test_a_faulty_kernel_is_replaced_under_auto_and_refused_under_triton(fault, device, tmp_path, monkeypatch, caplog):
    working = comex_kernels.fused.queue_aggregate

    def faulty(*args):
        if fault == "build":
            raise RuntimeError("out of resource: shared memory")
        out = working(*args)
        return 1.1 * out if fault == "result" else 1.1 * out - 0.1 * out.detach()

    monkeypatch.setattr(comex_kernels.fused, "queue_aggregate", faulty)
    config = tiny(tmp_path, **SMALLEST, device=device.type)
    with trainer_for(config) as (trainer, task):
        trainer, phase = as_on_a_gpu(trainer), plan_discovery(task, config, 1)
        kernels = chosen(method_checks, trainer.model, phase, config, trainer.machine)
        assert kernels.replaced == {"discovery": {"queue_aggregate": "torch"}}
        assert "The queue_aggregate kernel" in caplog.text
        ops = replace(trainer, kernels=kernels).build_step(phase).learner.objective.ops
        assert (ops.queue_aggregate.keywords, ops.sinkhorn.keywords) == ({"backend": "torch"}, {"backend": "triton"})

        with pytest.raises(InputError, match=r"the queue_aggregate kernel (differs|would not run)"):
            chosen(method_checks, trainer.model, phase, config.with_settings(backend="triton"), trainer.machine)


@needs_triton
def test_a_faulty_kernel_of_the_encoder_is_replaced(device, tmp_path, monkeypatch):
    working = comex_kernels.fused.norm_relu
    monkeypatch.setattr(comex_kernels.fused, "norm_relu", lambda *args: 1.1 * working(*args))
    config = tiny(tmp_path, **SMALLEST | {"batch_size": 2}, encoder="resnet18", device=device.type, cuda_graph=False)
    with trainer_for(config) as (trainer, task):
        trainer, phase = as_on_a_gpu(trainer), plan_discovery(task, config, 1)
        kernels = chosen(encoder_checks, trainer.model, phase, config, trainer.machine)
        replace(trainer, kernels=kernels).build_step(phase)
        ops = trainer.model.encoder.network.ops
    assert kernels.replaced == {"discovery": {"norm_relu": "torch"}}
    assert (ops.norm_relu.keywords, ops.norm_add_relu.keywords) == ({"backend": "torch"}, {"backend": "triton"})


def test_the_schedule():
    with trainer_for(tiny("unused")) as (_, task):
        phase = plan_discovery(task, preset("imagenet-a", start_size=128), 1)
    rates = [phase.learning_rate(epoch) for epoch in range(60)]
    assert rates[:6] == pytest.approx([0.001, 0.05075, 0.1005, 0.15025, 0.2, 0.2])
    assert (rates[32] + rates[33]) / 2 == pytest.approx(0.1005)
    assert 0.001 < rates[-1] < 0.0012
    assert [phase.image_size(epoch) for epoch in range(60)] == [128] * 30 + [176] * 18 + [224] * 12
