"""Identifies versions of the user's code, so that a result is reused only while that code is unchanged."""
