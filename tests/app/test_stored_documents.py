"""Files that the release's `life` commands wrote, and that later commands read."""

import pytest

from fabula import aio
from support.stored import assert_contains, assert_replays, extract_fixture, extract_log


@pytest.fixture
def expected():
    return extract_fixture("documents")


@pytest.mark.parametrize(("name", "habits"), [("run", None), ("run_with_habits", "habits.yaml")])
async def test_issue_and_habits_give_the_released_episode(expected, name, habits):
    result = await aio.run("issue.json", change="none", habits=habits)

    assert_contains(await aio.show(result.episode), expected[name])
    await assert_replays(result.episode)


async def test_labelled_pairs_give_the_released_standard(expected):
    assert_contains(await aio.life_labels("pairs.csv"), expected["labels"], tolerance=2e-3)


async def test_standard_gives_the_released_metrics(expected):
    bench = await aio.life_bench(["rules", "never_asks"], files=["issue.json"], standard="standard.json")

    assert_contains(bench.policies, expected["bench"])


async def test_stored_finding_gives_the_released_review_and_repair(expected):
    (result,) = await aio.import_log(extract_log("life-attributed"))

    assert_contains(await aio.life_reviews("failures.csv"), expected["reviews"])
    assert_contains((await aio.life_repair(result.episode)).habits, expected["repair"])


async def test_repeated_attribution_gives_the_released_finding(expected):
    (result,) = await aio.import_log(extract_log("life-attributed"))

    finding = await aio.attribute(result.episode)

    # The replays are new forks with random ids, since an export does not contain the episode's forks.
    released = {name: value for name, value in expected["finding"].items() if name not in ("evidence", "forks")}
    assert_contains(finding, released, tolerance=1e-3)
