"""Teams, a scripted model and an oracle, for comparing forks with direct runs of plain AutoGen."""
