"""Episode logs in Redis and in the archive."""
