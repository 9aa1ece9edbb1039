"""Accelerate's settings are global to the process, and it has no public way to start afresh."""

from accelerate.state import AcceleratorState


def forget_settings() -> None:
    """Let the next Accelerator choose its own precision. The process group stays."""
    AcceleratorState._reset_state()
