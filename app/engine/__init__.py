"""Configuration, launching episodes and forks, batches, and player sessions."""
