"""Measurements over logged episodes."""
