"""ECPO and its baselines. All but `bundles`, `methods` and `export` need the `train` extra."""
