"""The bridge that runs an unmodified AutoGen agent or team as one role or as a whole cast."""
