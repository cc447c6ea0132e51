"""Trees of episodes that have moved from Redis to compressed files."""
