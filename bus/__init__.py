"""Events, the Redis log, the actor loop and supervision. Independent of stories and models."""
