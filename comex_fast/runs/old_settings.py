"""The settings of a run of an earlier release, as today's."""

from typing import Any

_LOST_TERMS = ("class_prior", "inter_class_weight", "intra_class_weight")
_REMOVED = (*_LOST_TERMS, "join_bursts")


def upgraded(description: dict[str, Any]) -> dict[str, Any]:
    """From the content of config.json."""
    if description["format"] > 1:
        # Release 0.2 balanced all stored targets.
        settings = description["settings"]
        return description | {"settings": {"equal_classes": bool(settings.get("target_epochs"))} | settings}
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
    """Without the state of the class prior."""
    learner = checkpoint.get("learner", {})
    return checkpoint | {
        "learner": {name: learner[name] for name in learner if not name.startswith("objective.prior.")}
    }
