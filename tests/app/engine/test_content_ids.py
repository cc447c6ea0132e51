"""A stored result is reused only if its servers and code fingerprints are unchanged."""

import importlib
import sys
import time
from pathlib import Path

import pytest

from fabula import aio
from fabula.bus.code.fingerprints import compute_fingerprint
from support import stories
from support.actors import Go
from support.provider import MockProvider
from support.stories import MOCK

SWEEP_DESIGN = {"models": [MOCK], "judges": ["anthropic/judge"], "personas": ["kiln"], "turns": 1}
ACTOR_SOURCE = """
from support.actors import Actor, Done, Go

class UserActor(Actor):
    acts_on, sends = (Go,), (Done,)

    async def act(self, state, message, context):
        from .tools import prompts
        return [Done(prompts.TEXT)]
"""


def edit_file(path, text):
    time.sleep(0.02)  # file timestamps advance by clock ticks
    Path(path).write_text(text)


@pytest.fixture
def other_provider():
    mock = MockProvider()
    yield mock
    mock.close()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A package whose actor imports, inside a function, a module of a namespace package."""
    monkeypatch.syspath_prepend(tmp_path)
    Path("shop/tools").mkdir(parents=True)
    for name, text in {"__init__": "", "actor": ACTOR_SOURCE, "tools/prompts": "TEXT = 'old'", "unused": ""}.items():
        Path(f"shop/{name}.py").write_text(text)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


async def test_sweep_reruns_when_the_server_changes(provider, other_provider, monkeypatch):
    first = await aio.sweep(SWEEP_DESIGN)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", other_provider.url)
    assert (await aio.sweep(SWEEP_DESIGN)).model_calls == len(other_provider.requests) == 1
    monkeypatch.setenv("OPENAI_BASE_URL", f"{other_provider.url}/v1")
    assert (await aio.sweep(SWEEP_DESIGN)).model_calls == first.model_calls == len(other_provider.requests) - 1
    monkeypatch.setenv("OPENAI_BASE_URL", f"{other_provider.url}/v1/".replace("//", "//user:new-password@"))
    assert (await aio.sweep(SWEEP_DESIGN)).model_calls == 0


async def test_ablation_and_effect_rerun_when_the_server_changes(provider, other_provider, monkeypatch):
    parent = (await stories.run(turns=1)).episode

    async def count_calls():
        ablation = await aio.ablate(["kiln"], off=["planning"], turns=1, model=MOCK)
        return ablation.model_calls, (await aio.effect(parent, at=1, say="I wait.", pairs=5)).model_calls

    initial_counts = await count_calls()
    assert await count_calls() == (0, 0) and all(initial_counts)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{other_provider.url}/v1")
    assert sum(await count_calls()) == len(other_provider.requests) >= 0.8 * sum(initial_counts)
    assert (await aio.fork(parent, at=0)).model_calls == 0, "a fork still inherits its parent's answers"


def test_fingerprint_depends_only_on_imported_modules(project):
    importlib.import_module("shop.actor")
    fingerprints = [compute_fingerprint("shop.actor")]
    assert "shop.tools.prompts" not in sys.modules
    for name in ("unused", "tools/prompts", "__init__"):
        edit_file(f"shop/{name}.py", "TEXT = 'changed'")
        importlib.reload(sys.modules["shop"]), importlib.reload(sys.modules["shop.actor"])
        fingerprints.append(compute_fingerprint("shop.actor"))
    assert fingerprints[0] == fingerprints[1] and len(set(fingerprints) - {None}) == 3


@pytest.mark.parametrize(
    ("statement", "dependency"),
    [
        ("importlib.import_module('.tools.prompts', __package__)", "shop/tools/prompts.py"),
        ("importlib.import_module(f'shop.tools.{name}')", "shop/tools/prompts.py"),
        ("(HERE / 'tools' / f'{name}.md').read_text()", "shop/tools/planning.md"),
        ("Path(__file__).with_suffix('.md').read_text()", "shop/actor.md"),
        ("list(HERE.glob('tools/*.txt'))", "shop/tools/example.txt"),
        ("FileSystemLoader(HERE / 'tools')", "shop/tools/system.j2"),
        ("open('prompt.txt').read()", "prompt.txt"),
        ("(Path(__file__).parent / 'tools' / 'prompt.md').read_text()", "shop/tools/prompt.md"),
    ],
)
def test_fingerprint_covers_dynamic_imports_and_data_files(project, statement, dependency):
    edit_file("shop/actor.py", f"def load(name):\n    return {statement}")
    edit_file(dependency, "TEXT = 'old'")
    importlib.import_module("shop.actor")
    before = compute_fingerprint("shop.actor")
    edit_file(dependency, "TEXT = 'new'")
    assert compute_fingerprint("shop.actor") != before
    importlib.reload(sys.modules["shop.actor"])
    assert len({before, compute_fingerprint("shop.actor")} - {None}) == 2


async def test_module_edited_after_import_has_no_fingerprint_until_reloaded(project):
    prompts, actor = map(importlib.import_module, ("shop.tools.prompts", "shop.actor"))
    edit_file(prompts.__file__, "TEXT = 'newer'")
    assert compute_fingerprint("shop.actor") is None
    async with aio.worker(allow=[actor.UserActor]):
        importlib.reload(prompts)
        assert compute_fingerprint("shop.actor") is None, "the actor may still hold the old module's values"
        importlib.reload(actor)
        assert compute_fingerprint("shop.actor")
        assert not (await aio.run_cast({"only": "shop.actor:UserActor"}, [Go()])).on_fleet


async def test_worker_with_a_stale_dependency_is_not_used(project):
    async with aio.worker(allow=["shop.actor:UserActor"]):
        assert (await aio.run_cast({"only": "shop.actor:UserActor"}, [Go()])).on_fleet
        edit_file("shop/tools/prompts.py", "TEXT = 'newer'")
        assert not (await aio.run_cast({"only": "shop.actor:UserActor"}, [Go()])).on_fleet
