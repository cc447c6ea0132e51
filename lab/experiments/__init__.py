"""Effects, ablations, attribution and sweeps."""
