"""LifeIssueBench with its metrics and human labels, the credit benchmark, and repairs."""
