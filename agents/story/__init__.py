"""The actors of a story episode, each with its prompt template."""
