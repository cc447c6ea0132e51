"""The local provider, on a tiny model with random weights: only the schema can make its answers valid."""

import sys

import pytest

from fabula import BadInput, aio
from support import stories
from support.tiny_model import save_tiny_model


@pytest.mark.extras
async def test_untrained_model_gives_valid_answers_that_are_deterministic_per_seed(tmp_path):
    model = save_tiny_model(tmp_path / "tiny", 100_000)
    stories.write_config("[roles.narrator]\nmax_tokens = 20000")
    results = [await aio.run(turns=1, seed=seed, use={"narrator": model}) for seed in (1, 1)]
    calls = [call for call in await stories.read_bodies(results[0].episode, "call") if call.target == model]
    assert [(call.outcome.status, call.outcome.cost_usd) for call in calls] == [("ok", 0)]
    assert await stories.read_transcript(results[0].episode) == await stories.read_transcript(results[1].episode)
    assert (await aio.verify(results[0].episode)).identical


@pytest.mark.extras
async def test_prompt_exceeding_the_context_is_rejected_not_truncated(tmp_path):
    result = await aio.run(model=save_tiny_model(tmp_path / "tiny", 64))
    assert result.status == "failed"
    assert "is over the context of 64" in result.reason


@pytest.mark.extras
async def test_directory_without_a_model_is_rejected(tmp_path):
    with pytest.raises(BadInput, match="cannot load local/"):
        await aio.run(model=f"local/{tmp_path}")


async def test_missing_extra_error_names_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "fabula.agents.models.local", raising=False)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(BadInput, match=r"pip install '\.\[local\]'"):
        await aio.run(model="local/anything")
