"""Training checkpoints that the release wrote."""

from pathlib import Path

import msgspec
import pytest

from fabula import aio, do
from fabula.life import Action, View
from fabula.scenarios.life.loading import load_issue
from support.stored import assert_contains, assert_replays, extract_fixture, extract_log, read_fixture

pytestmark = pytest.mark.extras

TRAINING_OPTIONS = {"bundles": 2, "steps": 4, "trials": 1, "seeds": 1, "test_issues": 1, "train_on": ["travel"]}


@pytest.fixture
def expected():
    Path("issue.json").write_bytes(read_fixture("documents")["issue.json"])
    return extract_fixture("checkpoints")


def assert_outputs(directory, expected, tolerance):
    """Assert that the checkpoint in `directory` has the `expected` metadata and scores for the same actions."""
    from fabula.agents.life.scorers import checkpoint

    path, view = Path(directory, "policy.safetensors"), View.from_issue(load_issue("issue.json"))
    actions = msgspec.convert(expected["actions"], list[Action])
    trained = checkpoint.load_scorers(path.resolve(), digest="")
    scorers = {name: getattr(trained, name) for name in expected["scores"]}
    scores = {
        name: scorer.score_rows([scorer.encode_actions(view, actions)]).tolist() for name, scorer in scorers.items()
    }
    assert_contains(checkpoint.read_checkpoint(path)[0], expected["card"])
    assert_contains(scores, expected["scores"], tolerance)
    if expected["card"]["scorer"] == "network":  # The tiny language model gives its best two actions equal scores.
        assert_contains(trained.decide(view), expected["decision"])


@pytest.mark.parametrize("directory", ["network/ecpo", "network/reward_reranker", "lora/ecpo"])
def test_checkpoint_gives_the_released_scores(expected, directory):
    assert_outputs(directory, expected["outputs"][directory], tolerance=1e-5)


async def test_interrupted_training_resumes_to_the_released_scores(expected):
    assert (expected["outputs"]["network/ecpo"]["card"]["step"], expected["resumed"]["card"]["step"]) == (2, 4)

    await aio.life_train(["ecpo"], out="network", **TRAINING_OPTIONS)

    assert_outputs("network/ecpo", expected["resumed"], tolerance=1e-4)


async def test_fork_loads_the_checkpoint_that_its_log_names(expected):
    fork = await aio.fork(extract_log("life-trained"), do.World({"weather": "rain"}), at=1)

    assert (fork.status, fork.fallbacks) == ("completed", 0)
    assert "sent" in [call.source for call in (await aio.show(fork.episode)).calls if call.purpose == "decide"]
    await assert_replays(fork.episode)
