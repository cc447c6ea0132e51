"""Fits the Critic's networks on the credit benchmark's training set, and overwrites policies/life/critic.json."""

from pathlib import Path

import msgspec

from fabula.lab.life.simulated_replays import generate_training_examples, train_critic

if __name__ == "__main__":
    output_path = Path(__file__).parents[1] / "policies" / "life" / "critic.json"
    output_path.write_bytes(msgspec.json.encode(train_critic(generate_training_examples())) + b"\n")
