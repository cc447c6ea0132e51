"""Events, their encoding, and the history that a log records."""
