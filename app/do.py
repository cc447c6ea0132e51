"""The intervention types that `fork`, `effect` and `intervene` accept."""

from fabula.replay.interventions import (
    Drop,
    Edit,
    Force,
    Insert,
    Off,
    Patch,
    Prompt,
    Resample,
    Say,
    Setting,
    Use,
    World,
)

__all__ = ["Drop", "Edit", "Force", "Insert", "Off", "Patch", "Prompt", "Resample", "Say", "Setting", "Use", "World"]
