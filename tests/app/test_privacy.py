"""API keys are redacted from logs and output, and `delete` removes every copy of an episode's text."""

import io
import os
import signal
import zipfile
from pathlib import Path

import pytest
import redis
from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.cache import ChatCompletionCache
from autogen_ext.models.openai import OpenAIChatCompletionClient
from hypothesis import given, strategies as st

import fabula
from fabula import Actor, BadInput, Message, Persona, aio
from fabula.agents.team.recording_client import MODEL_INFO
from fabula.bus.files import get_temporary_path
from fabula.bus.log.redaction import Redactor
from fabula.bus.storage.embedded.maintenance import run_maintenance
from fabula.bus.storage.embedded.server import EmbeddedServer
from support.commands import run_cli_error
from support.provider import Answer, Error

KEY = "sk-zq/0123456789abcdef"
KEY_FRAGMENT = "0123456789ab"
MARKER = "zqconfession"


async def read_log_text(episode="last"):
    await aio.export_log(episode, log := io.BytesIO())
    return log.getvalue().decode()


@pytest.mark.parametrize("provider_name", ["openai", "anthropic", "ollama"])
async def test_api_key_in_a_response_is_redacted_from_drafts_and_the_log(provider, monkeypatch, provider_name):
    monkeypatch.setenv(f"{provider_name.upper()}_API_KEY", f"{KEY}\r")

    def respond(request):
        text = request.answer(**{"narration": f"It says {KEY} there."} if "narration" in request.fields else {}).text
        return Answer(text.replace("/", r"\/"), piece_delay_s=0.05 * ("next_event" in request.fields))

    provider.respond, drafts = respond, []
    async with aio.play("Rain", model=f"{provider_name}/mock", on_text=drafts.append) as story:
        assert (await story.say("Go on")).narration == "It says [hidden] there."
    assert drafts and "sk-zq" not in " ".join(drafts) + await read_log_text()


@given(st.text(max_size=30), st.integers(4, len(KEY)))
def test_redacted_draft_never_ends_in_a_key_prefix(preceding_text, prefix_length):
    assert "sk-z" not in Redactor([KEY]).redact_draft(preceding_text + KEY[:prefix_length]).removeprefix(preceding_text)


@pytest.mark.parametrize("url_template", ["http://{host}/v1?key={key}", "http://{key}@{host}/v1"])
async def test_api_key_in_a_base_url_is_redacted(provider, monkeypatch, url_template):
    monkeypatch.setenv("OPENAI_BASE_URL", url_template.format(host=provider.url.partition("//")[2], key=KEY_FRAGMENT))
    provider.respond = lambda request: Error(400, f"who is {KEY_FRAGMENT}?")
    try:
        await aio.run(model="openai/mock", turns=1)
    except BadInput as error:
        assert KEY_FRAGMENT not in str(error)
    assert '"type":"call"' in await read_log_text() and KEY_FRAGMENT not in await read_log_text()


async def test_ollama_api_key_is_not_sent_to_a_base_url_from_the_config_file(provider, monkeypatch):
    monkeypatch.setenv("OLLAMA_API_KEY", KEY)
    Path("fabula.toml").write_text(f'[models.far]\nmodel = "ollama/mock"\nbase_url = "{provider.url}"')
    await aio.run(model="far", turns=1)
    assert {request.headers["authorization"] for request in provider.requests} == {"Bearer none"}


async def test_api_key_in_an_exception_from_user_code_is_redacted(provider, monkeypatch):
    monkeypatch.setenv("WEATHER_TOKEN", KEY)

    def weather(city: str) -> str:
        """Look up the weather."""
        raise OSError(f"404 for /weather?key={os.environ['WEATHER_TOKEN']}")

    class Begin(Message, frozen=True):
        pass

    class LeakingActor(Actor):
        acts_on = (Begin,)

        async def act(self, state, message, context):
            weather("Kyoto")

    provider.respond = lambda request: Answer(tool_call=("weather", {"city": KEY}))
    await aio.run_team(lambda client: AssistantAgent("a", client, tools=[weather]), "Go", model="openai/mock")
    assert "404 for" in await read_log_text() and KEY_FRAGMENT not in await read_log_text()
    assert "key=[hidden]" in (await aio.run_cast({"leaking": LeakingActor}, [Begin()])).reason


@pytest.mark.parametrize("credentials", [{"api_key": KEY}, {"api_key": "none", "default_headers": {"x-api-key": KEY}}])
async def test_api_key_of_a_user_supplied_client_is_redacted_behind_a_cache(provider, credentials):
    client = OpenAIChatCompletionClient(
        model="own", base_url=os.environ["OPENAI_BASE_URL"], model_info=MODEL_INFO, max_retries=0, **credentials
    )
    provider.respond = lambda request: Error(400, f"no use for {KEY}")
    result = await aio.run_team(AssistantAgent("a", ChatCompletionCache(client)), "Go")
    await client.close()
    assert "no use for [hidden]" in result.reason and KEY_FRAGMENT not in await read_log_text()


def test_misplaced_secret_is_not_echoed_in_errors(monkeypatch):
    Path("fabula.toml").write_text('[models.m]\nmodel = "openai/m"\napi_key_env = "ZQK0123456789ABCDEF"')
    assert "ZQK" not in run_cli_error("run", "--model", "m")
    monkeypatch.setenv("FABULA_REDIS_URL", "unix://:AAA/BBB@/nowhere.sock")
    assert "BBB" not in run_cli_error("ls")


class EmbeddedHome:
    def __init__(self, path):
        self.path = path
        self.restart()

    def restart(self):
        fabula.ls()
        self.client = redis.Redis(unix_socket_path=str(EmbeddedServer(self.path)._ensure_socket_path()))
        self.client.config_set("rdbcompression", "no")  # compression would hide MARKER from `find_marked_files`

    def run_story(self):
        return fabula.run(Persona(emotional_need=MARKER), turns=2).episode

    def find_marked_files(self):
        """Return the names of the files that contain MARKER, including inside a zip archive."""

        def read_content(path):
            if not zipfile.is_zipfile(path):
                return path.read_bytes()
            with zipfile.ZipFile(path) as file:
                return b"".join(map(file.read, file.namelist()))

        return [path.name for path in self.path.rglob("*") if path.is_file() and MARKER.encode() in read_content(path)]


@pytest.fixture
def home(embedded_home):
    return EmbeddedHome(embedded_home)


def test_delete_removes_messages_sent_to_a_role_worker(home):
    with fabula.fleet(1, roles=["narrator"]):
        episode = home.run_story()
        assert home.find_marked_files() and any(map(home.client.xlen, home.client.keys("fabula:inbox:*")))
        fabula.delete(episode)
        assert home.find_marked_files() == []


def test_delete_clears_the_inbox_of_a_dead_worker(home):
    episode = home.run_story()
    home.client.xadd("fabula:inbox:elsewhere/1/ab", {"frames": MARKER})
    fabula.delete(episode)
    assert home.find_marked_files() == []


def test_delete_removes_imported_forks_and_archive_files(home):
    parent = home.run_story()
    for name, episode in (("parent.jsonl", parent), ("fork.jsonl", fabula.fork(parent, at=2, say="Hm").episode)):
        fabula.export_log(episode, name)
    fabula.delete(parent, with_forks=True)
    fabula.import_log("parent.jsonl"), fabula.import_log("fork.jsonl"), fabula.archive()
    assert home.find_marked_files()
    with pytest.raises(BadInput, match="`with_forks=True`"):
        fabula.delete(parent)

    fabula.delete(parent, with_forks=True)

    assert (fabula.ls(), home.find_marked_files()) == ([], [])


def test_delete_removes_temporary_files_left_by_a_crash(home):
    episode = home.run_story()
    temporary_path = get_temporary_path(home.path / "archive" / episode[:2] / f"{episode}.zip")
    temporary_path.parent.mkdir(parents=True)
    for path in (temporary_path, home.path / "redis" / "temp-rewriteaof-1.aof"):
        path.write_text(MARKER)
    os.kill(home.client.info()["process_id"], signal.SIGKILL)
    home.restart()
    fabula.delete(episode)
    assert home.find_marked_files() == []


async def test_interrupted_delete_is_completed_by_maintenance(embedded_home, monkeypatch):
    home = EmbeddedHome(embedded_home)
    episode = home.run_story()

    async def raise_interrupted(*_):
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(EmbeddedServer, "rewrite_files", raise_interrupted)
        await aio.delete(episode)
    assert home.find_marked_files()
    await run_maintenance(embedded_home, 3_600)
    assert home.find_marked_files() == []
