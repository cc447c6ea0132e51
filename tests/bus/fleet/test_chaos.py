import pytest

from support.chaos import FAULTS, run_chaos


@pytest.mark.parametrize("cluster", [False, True], ids=["one server", "cluster"])
async def test_stories_are_unchanged_by_every_fault_type(tmp_path, provider, cluster):
    report = await run_chaos(tmp_path, provider, faults=2 * len(FAULTS), seed=1, cluster=cluster, concurrency=4)
    assert report["faults"] == dict.fromkeys(FAULTS, 2)
    assert report["episodes"] >= 4
    assert report["wrong"] == []
