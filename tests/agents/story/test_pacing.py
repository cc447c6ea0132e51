from support import stories
from support.stories import is_narrator_turn

BENCHMARK_CONFIG = '[pacing]\nprofile = "benchmark"'


def build_shift_responder(*turns, signals=None):
    def respond(request):
        if request.role != "narrator":
            return None
        turn = next(turn for turn in range(1, 30) if is_narrator_turn(request, turn))
        changes = request.build_default_answer()["changes"] if turn in turns else []
        return request.answer(changes=changes, user_signal=(signals or {}).get(turn, "none"))

    return respond


async def read_levels(result):
    return list({pace.turn: pace.level for pace in await stories.read_bodies(result.episode, "pace")}.values())


async def test_default_profile_counts_turns_since_the_last_shift(provider):
    provider.respond = build_shift_responder(3, 11)
    result = await stories.run(turns=14)
    assert await read_levels(result) == [0, 0, 0, 0, 0, 0, 0, 1, 1, 2, 3, 0, 0, 4]
    assert ["must shift" in request.prompt for request in provider.get_requests("narrator")].index(True) == 10


async def test_benchmark_profile_counts_from_the_start_and_omits_resistance_signals(provider):
    stories.write_config(BENCHMARK_CONFIG)
    provider.respond = build_shift_responder(3, 8)
    assert await read_levels(await stories.run(turns=9)) == [0, 0, 0, 0, 1, 1, 2, 3, 4]
    for request in provider.get_requests("narrator"):
        assert request.fields["user_signal"]["enum"] == ["none", "danger"]
        assert "refus" not in request.prompt.lower()


async def test_missed_shift_is_logged_and_requested_again(provider):
    provider.respond = build_shift_responder(9)
    result = await stories.run(turns=11)
    assert [missed.turn for missed in await stories.read_bodies(result.episode, "shift_missed")] == [8]
    assert "did not come" in provider.get_requests("narrator")[8].prompt
    assert result.checks["missed_shift"] == 1


async def test_user_resistance_waives_the_required_shift_and_its_check(provider):
    provider.respond = build_shift_responder(10, signals={8: "slow", 9: "refusal"})
    result = await stories.run(turns=11)
    assert await stories.read_bodies(result.episode, "shift_missed") == []
    assert "only if user_signal is none" in provider.get_requests("narrator")[7].prompt


async def test_overlapping_summaries_raise_the_level(provider):
    provider.respond = lambda request: request.role == "memory" and request.answer(just_happened="他们在雨里等着末班车")
    assert await read_levels(await stories.run(turns=4)) == [0, 1, 1, 4]
    assert "came to the same thing" in provider.get_requests("narrator")[1].prompt
