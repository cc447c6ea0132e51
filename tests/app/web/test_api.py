import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from threading import Event

import pytest

from fabula.lab.studies.design import load_study
from fabula.policies.story.rubric import DIMENSIONS
from fabula.web.application import ENDPOINTS
from fabula.web.endpoints import build_openapi
from support.commands import run_cli, run_cli_error, run_cli_json
from support.provider import Answer, Error
from support.stories import MOCK
from support.web import match_reply

MODELS = "[openai/secret-a, openai/secret-b, openai/secret-c]"
STUDY = f"name: pilot\nconsent: May we?\nparticipants: 3\nturns: 1\nmodels: {MODELS}\n"


def test_openapi_file_matches_the_endpoints():
    """Regenerate the file with `python -m fabula.web.application > docs/openapi.json`."""
    document = json.loads((Path(__file__).parents[3] / "docs" / "openapi.json").read_text(encoding="utf-8"))
    assert document == json.loads(json.dumps(build_openapi(ENDPOINTS)))


def test_requests_require_token_host_and_origin_and_cannot_reference_code_or_files(serve):
    web, episode = serve(), run_cli_json("run", "--turns", 1)["episode"]
    for endpoint in ENDPOINTS:
        path = endpoint.path.format(episode=episode, other=episode, name="x")
        assert web.request(endpoint.method, path, token="")[0] == 401
    assert web.request("GET", "/api/episodes", Host="fabula.example")[0] == 403
    assert web.request("POST", "/api/plays", {"about": "x"}, Origin="http://localhost:1")[0] == 403
    assert web.request("GET", "/api/episodes", Origin=web.url)[0] == 200
    assert web.request("POST", "/api/plays", {"about": "x" * 100_001})[0] == 413
    assert web.request("POST", "/api/plays", b'{"about": "\xff"}')[0] == 400
    Path("mine.py").write_text("open('imported', 'w')")
    Path("do.yaml").write_text("{do: off, role: memory}")
    run_cli("export", episode, "--out", "log.jsonl")
    episode_path = f"/api/episodes/{episode}"
    for path, body, status in [
        (f"{episode_path}/fork", {"do": [{"DO": "use", "role": "memory", "Actor": "mine:Actor"}]}, 403),
        (f"{episode_path}/fork", {"do": [{"do": "use", "role": "memory", "actor": " Local/directory"}]}, 403),
        (f"{episode_path}/fork", {"do": ["do.yaml"]}, 400),
        (f"{episode_path}/effect", {"do": [{"do": "off", "role": "memory"}], "on": "mine:score"}, 403),
        (f"{episode_path}/attribute", {"on": "mine:score"}, 403),
        (f"{episode_path}/attribute", {"on": "judge:notes/rubric.md"}, 403),
        ("/api/episodes/log.jsonl/fork", {}, 400),
    ]:
        assert web.request("POST", path, body)[0] == status, body
    assert not Path("imported").exists() and len(run_cli_json("ls")) == 1
    assert "give another --port" in run_cli_error("serve", "--port", web.port)


def test_play_deduplicates_input_resumes_its_stream_rewinds_and_deletes_the_tree(serve, provider):
    web = serve("--model", MOCK)
    episode = web.call("POST", "/api/plays", {"about": "A lighthouse", "intake": True})["episode"]
    play_path = f"/api/plays/{episode}"
    web.stream(f"{play_path}/stream", lambda event: event["kind"] == "intake")
    web.call("POST", f"{play_path}/answer_intake", {"answers": ["By the sea"]})
    opening = web.stream(f"{play_path}/stream", match_reply(0))
    with ThreadPoolExecutor() as pool:
        statuses = pool.map(
            lambda _: web.request("POST", f"{play_path}/say", {"after": 0, "text": "I knock"})[0], range(4)
        )
    assert sorted(statuses) == [200, 409, 409, 409]
    later_events = [event for _, event in web.stream(f"{play_path}/stream", match_reply(1), after=str(opening[-1][0]))]
    assert [event["text"] for event in later_events if event["kind"] == "said"] == ["I knock"]
    assert not {event.get("id") for event in later_events if "id" in event} & {event.get("id") for _, event in opening}
    fork_path = f"/api/plays/{web.call('POST', f'{play_path}/rewind')['episode']}"
    web.call("POST", f"{fork_path}/say", {"after": 0, "text": "I wait"})
    fork_events = web.stream(f"{fork_path}/stream", match_reply(1))
    assert [event["text"] for _, event in fork_events if event["kind"] == "said"] == ["I wait"]
    web.call("DELETE", fork_path)
    assert web.call("GET", "/api/episodes") == []


def test_event_pages_concatenate_to_the_full_log(serve):
    web, episode = serve(), run_cli_json("run", "--turns", 14)["episode"]
    expected_ids = [json.loads(line)["id"] for line in run_cli("tail", episode, "--json").stdout.splitlines()]
    for _ in ("in Redis", "archived"):
        page = web.call("GET", f"/api/episodes/{episode}/events")
        rows = page["rows"]
        while page["first"]:
            page = web.call("GET", f"/api/episodes/{episode}/events?before={page['first']}")
            rows = page["rows"] + rows
        assert [row["id"] for row in rows] == expected_ids and len(expected_ids) > 200
        run_cli("archive")
    assert [len(web.call("GET", f"/api/episodes?q={query}")) for query in ("lighthouse+COMPLETED", "failed")] == [1, 0]


def test_participant_accesses_only_their_story_and_sees_no_hidden_data(serve, provider):
    Path("study.yaml").write_text(STUDY)
    web = serve("--study", "study.yaml")
    token, other_token, _ = (link.partition("#token=")[2] for link in web.served["studies"]["pilot"])
    assert web.call("POST", "/api/study/begin", {"about": "Rain"}, token)["step"] == "consent"
    web.call("POST", "/api/study/consent", token=token)
    responses = [web.call("POST", "/api/study/begin", {"about": "Rain"}, token) for _ in range(2)]
    play_path = f"/api/plays/{responses[0]['episode']}"
    responses += web.stream(f"{play_path}/stream", match_reply(0), token)
    assert responses[0] == responses[1] and web.request("GET", f"{play_path}/stream", token=other_token)[0] == 404
    owner_endpoints = [endpoint for endpoint in ENDPOINTS if endpoint.audience == "owner"]
    for endpoint in owner_endpoints:
        path = endpoint.path.format(episode=responses[0]["episode"], other="x", name="x")
        assert web.request(endpoint.method, path, token=token)[0] == 403
    assert web.request("GET", "/api/study", token=token.replace("pilot.0", "pilot.1"))[0] == 401
    assert (
        web.request("POST", "/api/study/answer", {"place": 0, "marks": dict.fromkeys(DIMENSIONS, 3)}, token)[0] == 409
    )
    provider.respond = lambda request: Error(404, f"no model {request.body['model']}")
    web.call("POST", f"{play_path}/say", {"after": 0, "text": "Hello"}, token)
    responses += web.stream(f"{play_path}/stream", lambda event: event.get("status") in ("failed", "suspended"), token)
    (world,) = (
        json.loads(line)["body"] for line in run_cli("export", "last").stdout.splitlines() if '"type":"world"' in line
    )
    hidden_texts = [
        "secret-",
        *world["secrets"],
        world["characters"]["protagonist"]["motive"],
        provider.requests[0].prompt[:40],
    ]
    assert [text for text in hidden_texts if text in json.dumps(responses)] == []
    web.call("DELETE", play_path, token=token)
    assert web.call("GET", "/api/study", token=token)["place"] == 1
    assert 429 in {web.request("GET", "/api/study", token=other_token)[0] for _ in range(250)}


def test_deleting_a_story_from_the_cli_deletes_its_rating(serve, provider):
    Path("study.yaml").write_text(STUDY)
    web = serve("--study", "study.yaml")
    token = web.served["studies"]["pilot"][0].partition("#token=")[2]
    web.call("POST", "/api/study/consent", token=token)
    progress = web.call("POST", "/api/study/begin", {"about": "Rain"}, token)
    web.stream(f"/api/plays/{progress['episode']}/stream", match_reply(0), token)
    web.call("POST", f"/api/plays/{progress['episode']}/leave", token=token)
    web.call("POST", "/api/study/answer", {"place": 0, "marks": dict.fromkeys(progress["dimensions"], 4)}, token)
    web.stop()
    assert run_cli_json("study", "study.yaml")["answers"] == 1

    run_cli("delete", progress["episode"], "--yes")

    assert run_cli_json("study", "study.yaml")["answers"] == 0
    web.start()


def test_participant_story_is_suspended_at_its_call_budget(serve, provider):
    Path("study.yaml").write_text(f"{STUDY}calls_per_story: 2")
    web = serve("--study", "study.yaml")
    token = web.served["studies"]["pilot"][0].partition("#token=")[2]
    web.call("POST", "/api/study/consent", token=token)
    play_path = f"/api/plays/{web.call('POST', '/api/study/begin', {'about': 'Rain'}, token)['episode']}"
    for _ in range(2):
        web.stream(f"{play_path}/stream", lambda event: event.get("status") == "suspended", token)
        web.call("POST", f"{play_path}/go_on", token=token)
    assert len(provider.requests) == 2


@pytest.mark.parametrize("model_count", range(3, 9))
def test_model_order_is_balanced_by_position_and_predecessor(model_count):
    Path("study.yaml").write_text(
        f"name: s\nconsent: Yes?\nmodels: {[f'openai/{index}' for index in range(model_count)]}"
    )
    orders = list(map(load_study(Path("study.yaml")).get_order, range(2 * model_count)))
    position_counts = Counter(item for order in orders for item in enumerate(order))
    pair_counts = Counter(item for order in orders for item in pairwise(order))
    assert (len(position_counts), set(position_counts.values())) == (model_count**2, {2})
    assert (len(pair_counts), set(pair_counts.values())) == (model_count * (model_count - 1), {2})


def test_rejected_input_keeps_the_pause_and_delete_cancels_running_forks(serve, provider):
    web = serve("--model", MOCK)
    episode = web.call("POST", "/api/plays", {"about": "A lighthouse"})["episode"]
    play_path = f"/api/plays/{episode}"
    web.stream(f"{play_path}/stream", match_reply(0))
    web.call("POST", f"{play_path}/pause")
    assert web.request("POST", f"{play_path}/say", {"after": 9, "text": "I climb"})[0] == 409
    assert run_cli_json("ls")[0]["status"] == "paused"
    web.call("POST", f"{play_path}/say", {"after": 0, "text": "I climb"})
    web.stream(f"{play_path}/stream", match_reply(1))
    web.call("POST", f"{play_path}/pause")
    request_received = Event()
    provider.respond = lambda request: request_received.set() or Answer(request.answer().text, piece_delay_s=1)

    with ThreadPoolExecutor() as pool:
        body = {"do": [{"do": "say", "text": "I wait"}], "at": 1, "on": "turns"}
        estimate = pool.submit(web.request, "POST", f"/api/episodes/{episode}/effect", body)
        assert request_received.wait(30)
        web.call("DELETE", play_path)

    assert (estimate.result()[0], web.call("GET", "/api/episodes")) == (409, [])


@pytest.mark.parametrize("kind", ["story", "life"])
def test_input_resumes_a_paused_episode(serve, kind):
    web = serve()
    play_path = "/api/plays/" + web.call("POST", "/api/plays", {"about": "A quiet trip", "kind": kind})["episode"]
    turn = web.stream(f"{play_path}/stream", lambda event: event["kind"] == "reply")[-1][1]["turn"]
    web.call("POST", f"{play_path}/pause")

    web.call("POST", f"{play_path}/say", {"after": turn, "text": "I love nature"})

    assert web.stream(f"{play_path}/stream", match_reply(turn + 1))


def test_stream_resumes_from_any_position_including_inside_a_commit(serve):
    web, stream_path = serve(), f"/api/episodes/{run_cli_json('run', '--turns', 1)['episode']}/stream"

    def read_rows(after):
        return web.stream(stream_path, lambda event: event.get("status") == "completed", after=str(after))[:-1]

    all_rows = read_rows(0)
    assert [position for position, _ in all_rows] == list(range(1, len(all_rows) + 1)) != []
    assert all(read_rows(after) == all_rows[after:] for after in range(len(all_rows)))


def test_calls_of_many_sessions_are_concurrent(serve, provider):
    web, session_count, requests, all_received = serve("--model", MOCK), 24, [], Event()

    def record_and_delay(request):
        requests.append(request)
        if len(requests) == session_count:
            all_received.set()
        return 60

    provider.delay_s = record_and_delay
    for index in range(session_count):
        web.call("POST", "/api/plays", {"about": f"Lighthouse {index}"})

    assert all_received.wait(30)
