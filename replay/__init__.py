"""Replay, cuts, interventions and effect estimates on logged episodes, for any cast."""
