"""The async functions that implement the commands. `fabula.aio` exports the public ones."""
