"""Serves a study in the test's own process, and acts as its participants."""

import json
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from fabula import aio
from fabula.policies.story.rubric import DIMENSIONS
from support.web import match_reply

MODELS = ["openai/a", "openai/b", "openai/c"]


def write_study(**fields):
    defaults = {"name": "s", "consent": "May we?", "participants": 2, "turns": 1}
    models = {} if "pairs" in fields else {"models": MODELS}
    Path("study.yaml").write_text(json.dumps(defaults | models | fields))


def write_pair_sheet(name, plan, pair_count=3):
    """Write `name`.csv with pairs whose first plan is `plan`, and a key file that contains `plan`."""
    rows = "".join(f"p{index},Ann,sunny,{plan},other\n" for index in range(pair_count))
    Path(f"{name}.csv").write_text(f"pair,person,world,plan_a,plan_b\n{rows}")
    Path(f"{name}.key.json").write_text(json.dumps({"plan": plan}))


@asynccontextmanager
async def serve_study(path="study.yaml"):
    """Yield the owner's client, followed by one client for each participant."""
    async with aio.serve(0, studies=[path]) as served, aiohttp.ClientSession(served.url) as session:
        (links,) = served.studies.values()
        yield [Client(session, link.partition("#token=")[2]) for link in (served.link, *links)]


class Client:
    def __init__(self, session, token):
        self._session, self.token, self._headers = session, token, {"Authorization": f"Bearer {token}"}

    def with_token(self, token):
        return Client(self._session, token)

    async def sign_out(self):
        """Return a client with the new link."""
        return self.with_token((await self.post("study/sign_out"))["token"])

    def open_stream(self, episode):
        return self._session.get(f"/api/plays/{episode}/stream", headers=self._headers)

    async def send_request(self, method, path, expected_status=200, **body):
        async with self._session.request(method, f"/api/{path}", json=body or None, headers=self._headers) as response:
            assert response.status == expected_status, await response.text()
            return await response.json()

    async def get(self, path):
        return await self.send_request("GET", path)

    async def post(self, path, expected_status=200, **body):
        return await self.send_request("POST", path, expected_status, **body)

    async def wait_for_event(self, episode, predicate):
        async with self.open_stream(episode) as response:
            async for line in response.content:
                if line.startswith(b"data:") and predicate(event := json.loads(line[5:])):
                    return event
        raise AssertionError(f"the stream of {episode} ended without a matching event")

    async def begin_story(self, **seed):
        """Consent, begin the next story, wait for its opening, and return its episode id."""
        await self.post("study/consent")
        episode = (await self.post("study/begin", about="Rain", **seed))["episode"]
        await self.wait_for_event(episode, match_reply(0))
        return episode

    async def leave_and_rate(self, episode):
        index = (await self.get("study"))["place"]
        await self.post(f"plays/{episode}/leave")
        await self.wait_for_event(episode, lambda event: event["kind"] == "ended")
        return await self.post("study/answer", place=index, marks=dict.fromkeys(DIMENSIONS, 4))

    async def complete_story(self, **seed):
        await self.leave_and_rate(episode := await self.begin_story(**seed))
        return episode
