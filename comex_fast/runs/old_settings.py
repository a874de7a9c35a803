"""The settings of a run of an earlier release, as today's."""

from typing import Any

_LOST_TERMS = ("class_prior", "inter_class_weight", "intra_class_weight")
_REMOVED = (*_LOST_TERMS, "join_bursts")


def upgraded(description: dict[str, Any]) -> dict[str, Any]:
    """From the content of config.json."""
    return _of_release_2(_of_release_1(description) if description["format"] == 1 else description)


def _of_release_2(description: dict[str, Any]) -> dict[str, Any]:
    settings = dict(description["settings"])
    settings.setdefault("equal_classes", bool(settings.get("target_epochs")))  # It balanced all stored targets.
    if settings.pop("whiten_patches", False):
        settings["encoder"] = f"whitened-{settings['encoder']}"
    if "as_simgcd" in settings:
        settings["as_in_gcd"] = settings.pop("as_simgcd")
    if settings.get("recipe") == "fine-tune":
        settings["recipe"] = "last-blocks"
    settings = {name: value for name, value in settings.items() if name not in ("prefetch", "hw_decoder_load")}
    chosen = [name for name in description.get("chosen", ()) if name in settings]
    return description | {"settings": settings, "chosen": chosen}


def _of_release_1(description: dict[str, Any]) -> dict[str, Any]:
    settings, requested = description["settings"], description.get("requested", {})
    surveyed = settings.get("survey") or requested.get("num_novel_classes") == "auto"
    # Such a run trained heads too, but its classifier was fitted without them.
    by_survey = surveyed and settings.get("frozen_views") and settings.get("calibrate")
    added = {"labels_from": "survey" if by_survey else "heads", "join_copies": False}
    return description | {
        "settings": added | {name: value for name, value in settings.items() if name not in _REMOVED},
        "requested": {name: value for name, value in requested.items() if name not in _REMOVED},
        "lost_terms": [name for name in _LOST_TERMS if settings.get(name)],
    }


def upgraded_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Without the state of the class prior, and with the stored targets under their present name."""
    learner = {name: own for name, own in checkpoint.get("learner", {}).items() if "objective.prior." not in name}
    if "objective.targets" in learner:
        learner["objective.stored"] = learner.pop("objective.targets")
    return checkpoint | {"learner": learner}
