"""The constants of the survey's search. `python -m bench.fit_survey` fits them, and says what each step is worth."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    neighbours_power: float = 0.315
    """Each of N rows has N to this power of neighbours, so that a large set's graph does not follow every detail."""
    rows_per_resolution: float = 621.0
    """The cut's resolution is the number of rows over this."""
    least_resolution: float = 0.767
    label_weight: float = 4.79
    """A labelled row counts for so many more: in its centre, and in the cut, where its class then attracts less."""
    most_link: float = 0.133
    """A group is a part of another if its link to it is stronger than this."""
    link_size_power: float = 0.12
    """A link is scaled by the group's size to this power, because more of a small class lies at its border."""
    least_size: float = 14.6
    """A group is a knot in the noise if it has fewer rows than this, once they are scaled by its clearness."""
    clearness_power: float = 1.51
    missing_labels_weight: float = 2.21
    """How much more lenient the tests are with a group that lacks the labelled rows of the classes beside it."""
    stray: float = 0.2
    """A row can be clutter only if it belongs to its group less than this, where a usual row has 1."""
