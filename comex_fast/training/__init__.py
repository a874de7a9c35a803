"""The loop, the step, the schedule and logging."""
