"""The action scorers of trained policies. They need the `train` extra."""
