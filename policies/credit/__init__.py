"""Credit assignment for any cast: which replays to run, and what to conclude from them."""
