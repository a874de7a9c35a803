"""The loop, the step, the schedule, distribution and logging."""
