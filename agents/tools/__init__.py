"""The user's tools, in any framework: their kinds, when they may run, and their records."""
