"""The Redis server that Fabula runs when FABULA_REDIS_URL is not set."""
