"""The kinds of value that a setting can take."""

from typing import Annotated, TypeVar

from annotated_types import Interval
from tyro.conf import Suppress

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 4, 2048
MAX_PIXELS = 400_000_000
"""A larger picture is skipped by its header. This is twice the largest phone sensor."""

Share = Annotated[float, Interval(ge=0, le=1)]
Part = Annotated[float, Interval(gt=0, le=1)]
Positive = Annotated[float, Interval(gt=0)]
Amount = Annotated[float, Interval(ge=0)]
Count = Annotated[int, Interval(ge=0)]
Several = Annotated[int, Interval(ge=1)]
Few = Annotated[int, Interval(ge=1, le=1000)]
FewOrNone = Annotated[int, Interval(ge=0, le=1000)]
Width = Annotated[int, Interval(ge=1, le=65_536)]
Side = Annotated[int, Interval(ge=MIN_IMAGE_SIZE, le=MAX_IMAGE_SIZE)]
ClassCount = Annotated[int, Interval(ge=1, le=100_000)]

Value = TypeVar("Value")
Detail = Annotated[Value, Suppress]
"""A preset or a recipe fixes it, so it has no flag. A run stores it all the same, and resumes with it."""
