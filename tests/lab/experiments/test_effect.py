from statistics import fmean

import pytest

from fabula import BadInput, aio, do
from support import stories
from support.known_effects import ACTORS, Problem, Score, score
from support.provider import Error


async def estimate_edit_effect(parent, changes, **options):
    edit = do.Edit({f"problem.{name}": value for name, value in changes.items()}, event="1.helper.1")
    return await aio.effect(parent, edit, **{"on": score, "allow": ACTORS.values()} | options)


async def run_parent(seed=0):
    return (await aio.run_cast(ACTORS, [Problem()], seed=seed)).episode


async def test_large_effect_stops_early_and_rerun_sends_no_calls():
    parent = await run_parent()
    result, rerun = [await estimate_edit_effect(parent, {"worth": 3}, pairs=200) for _ in range(2)]
    assert (result.stopped, result.significant) == ("clear", True)
    assert result.low < 3 < result.high and result.samples <= 16
    assert (rerun.effect, rerun.model_calls, rerun.calls_reused) == (result.effect, 0, result.model_calls)
    assert [summary.episode for summary in await aio.ls()] == [parent], "`ls` must not list samples"


async def test_control_arm_has_no_selection_bias_from_worst_parent():
    parents = [await run_parent(seed) for seed in range(30)]
    scores = [(await stories.read_bodies(parent, "score"))[0]["value"] for parent in parents]
    result = await estimate_edit_effect(
        parents[scores.index(min(scores))], {"hint": "a placebo"}, pairs=64, stop_early=False
    )
    assert min(scores) < -1.5
    assert abs(result.control_mean) < 0.4 and not result.significant


async def test_sample_used_as_parent_gets_independent_samples():
    first = await estimate_edit_effect(await run_parent(), {"hint": "a placebo"}, pairs=8)
    worst = min((pair.control for pair in first.pairs), key=lambda arm: arm.utility)
    second = await estimate_edit_effect(worst.episode, {"hint": "a placebo"}, pairs=8)
    assert second.calls_reused == 0


async def test_arms_share_calls_unaffected_by_intervention(provider):
    provider.never_repeats = True
    parent = (await stories.run()).episode
    provider.requests.clear()
    result = await aio.effect(parent, use={"judge": "openai/other"}, at=2, pairs=3, on="empathy")
    assert (len(provider.get_requests("narrator")), len(provider.get_requests("judge"))) == (3 * 2, 3 * 2)
    assert result.model_calls == len(provider.requests) <= result.forecast.calls
    assert result.effect == pytest.approx(fmean(pair.treated.utility - pair.control.utility for pair in result.pairs))


async def test_forecast_precedes_first_call_and_max_calls_is_enforced(provider):
    stories.write_config('[models.m]\nmodel = "openai/mock"\ninput_usd_per_million = 10\noutput_usd_per_million = 0')
    parent = (await stories.run(model="m")).episode
    provider.requests.clear()
    forecasts = []
    options = {
        "at": 1,
        "say": "Other words",
        "max_calls": 70,
        "on_forecast": lambda forecast: forecasts.append((forecast, len(provider.requests))),
    }
    assert (await aio.effect(parent, dry_run=True, **options)).samples == 0
    result = await aio.effect(parent, **options)
    assert forecasts == [(result.forecast, 0)] * 2
    assert (result.forecast.calls, result.forecast.cost_usd) == (70, pytest.approx(0.07))
    assert (result.stopped, result.failed_samples) == ("budget", 0)
    assert 40 < len(provider.requests) == result.model_calls <= 70
    assert result.cost_usd == pytest.approx(0.001 * result.model_calls)


async def test_treatment_with_extra_calls_does_not_exceed_max_calls(provider):
    parent = (await stories.run()).episode
    provider.requests.clear()
    result = await aio.effect(
        parent, do.Patch("pacing", {"missed": True}), at=3, max_calls=8, use={"oracle": stories.MOCK}
    )
    assert len(provider.requests) <= 8
    assert result.samples + result.failed_samples == len(result.pairs) > 0


async def test_failed_samples_are_counted():
    result = await estimate_edit_effect(await run_parent(), {"fails": 0.5}, pairs=24, stop_early=False)
    assert 0 < result.failed_samples == sum(result.failures.values()) == 24 - result.samples
    assert all(reason.startswith("treated: failed (") for reason in result.failures)


async def test_unscored_episode_is_failed_sample_and_repeated_failures_stop_sampling(provider):
    parent = (await stories.run(turns=1)).episode
    provider.respond = lambda request: request.body["model"] == "broken" and Error(400)
    result = await aio.effect(parent, use={"judge": "openai/broken"}, pairs=100)
    assert (result.effect, result.stopped, result.failures) == (None, "failures", {"treated: unscored": 8})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "empathie"}, "did you mean 'empathy'"),
        ({"on": lambda trial: trial.last(Score).value}, "on the parent, the measure raised AttributeError"),
        ({"use": {"judge": "off"}}, "needs a story's judge"),
        ({"max_calls": 3}, "one pair takes about"),
        ({"say": None}, "no intervention"),
        ({"pairs": 0}, "`pairs=` is 0"),
    ],
)
async def test_invalid_effect_options_are_rejected_before_any_call(provider, options, message):
    parent = (await stories.run()).episode
    provider.requests.clear()
    with pytest.raises(BadInput, match=message):
        await aio.effect(parent, **{"at": 1, "say": "x"} | options)
    assert provider.requests == []
