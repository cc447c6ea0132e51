"""Decision rules for stories: pacing, boundaries, novelty and the rubric."""
