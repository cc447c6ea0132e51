"""Confidence intervals, judge calibration and ranking."""
