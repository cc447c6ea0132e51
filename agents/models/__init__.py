"""The model adapter: one interface for requesting a typed answer from any provider."""
