"""The settings that were asked for, and that change nothing in the run that the others describe."""

from comex_fast.config import Augmentation, Config, Objective, Schedule, flag

_OF_HEADS = "hidden_dim proj_dim num_heads overcluster_factor class_experts batch_experts"
_OF_COMEX = "queue_size sinkhorn_epsilon sinkhorn_iters overcluster_factor"
_OF_STEPS = "compile cuda_graph checkpoint_minutes log_every tensorboard wandb profile"


def unused_settings(config: Config) -> dict[str, str]:
    """For each, a sentence that names its flag and says why."""
    data, augmentation, objective, schedule = config.data, config.augmentation, config.objective, config.schedule
    of_training = {*vars(Augmentation()), *vars(Objective()), *vars(Schedule())} - {"seed", "survey"}
    causes = [
        (
            not config.trains,
            f"method frozen_views pretrained {_OF_HEADS} {_OF_STEPS} {' '.join(of_training)}",
            "nothing trains when a survey of frozen features answers; --labels-from heads changes that",
        ),
        (not config.has_heads, "calibrate batch_expert_weight", "the survey answers, and not the heads"),
        (config.surveys and not objective.survey, "survey", "the run needs a survey for its count or its labels"),
        (config.method == "simgcd", _OF_COMEX, "SimGCD has no queue, no Sinkhorn and no over-clustering"),
        (config.method != "simgcd", "entropy_weight", "the method is not SimGCD"),
        (not config.architecture.token_views, "token_gb guard", "no tokens are stored"),
        (config.has_heads, "guard", "the heads answer, and they need their training"),
        (schedule.optimiser != "muon", "muon_lr discovery_muon_share", "the optimiser is not muon"),
        (not objective.target_epochs, "halved_rounds head_epochs equal_classes", "no targets are stored"),
        (config.architecture.encoder != "deepnet", "width", "the encoder is not deepnet"),
        (schedule.warmup_share is not None, "warmup_epochs", "--warmup-share sets the warm-up"),
        (bool(objective.target_epochs), "queue_size queue_alpha sharp", "stored targets take the queue's place"),
        (not objective.queue_size, "queue_alpha sharp", "there is no queue"),
        (not config.architecture.batch_experts, "reg_weight batch_expert_weight", "there are no batch experts"),
        (not augmentation.small_crops, "small_size small_area small_probs", "there are no --small-crops"),
        (
            not (augmentation.pad_prob or augmentation.in_pretraining().pad_prob or schedule.budget),
            "pad",
            "--pad-prob is 0",
        ),
        (not augmentation.jitter_prob and not augmentation.small_crops, "jitter", "--jitter-prob is 0"),
        (data.dataset != "imagenet", "imagenet_split", "the data set is not ImageNet"),
        (not data.labelled, "held_out join_copies", "it applies to --labelled photos"),
        (bool(data.labelled), "test_per_class download labelled_share", "it applies to a --data-dir"),
        ("/" in config.architecture.encoder, "mean std interpolation", "a pretrained encoder brings its own"),
    ]
    settings, unused = config.settings(), dict[str, str]()
    for applies, names, cause in causes:
        for name in sorted(config.chosen.intersection(names.split())) if applies else ():
            shown = flag(f"no_{name}" if settings[name] is False else name)
            unused.setdefault(name, f"{shown} has no effect, because {cause}")
    return unused
