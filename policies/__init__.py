"""Pure decision rules. Nothing here does I/O."""
