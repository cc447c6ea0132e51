"""The actor loop: scheduling, supervision and recorded calls."""
