"""Personas, life issues, and the loader for user-written YAML, JSON and TOML files."""
