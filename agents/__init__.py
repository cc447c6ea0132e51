"""The built-in actors, with their messages and prompts, and the registry of episode kinds."""
