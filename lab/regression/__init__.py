"""Regression tests of users' agents, for `fabula.testing` and the pytest plugin."""
