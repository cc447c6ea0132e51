"""Workers that run the episodes queued on one Redis."""
