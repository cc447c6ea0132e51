"""The command line. Commands import their dependencies lazily, so that `--help` starts quickly."""
