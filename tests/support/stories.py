"""Functions that run a story on the mock provider and read its log."""

import io
import json
from pathlib import Path

from fabula import aio

MOCK = "openai/mock"
EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2-auditor.jsonl"
ROLES = ("architect", "narrator", "user", "memory", "planning", "artifact", "judge")


def write_config(text="", **role_settings):
    """Write fabula.toml, with `role_settings` for every role that calls a model."""
    settings = "".join(f"{name} = {json.dumps(value)}\n" for name, value in role_settings.items())
    tables = "".join(f"[roles.{role}]\n{settings}" for role in ROLES) if settings else ""
    Path("fabula.toml").write_text(f"{text}\n{tables}", encoding="utf-8")


async def run(scenario="lighthouse", **options):
    return await aio.run(scenario, **{"model": MOCK, "turns": 3} | options)


async def read_events(episode, *types):
    return [event async for _, event in aio.tail(episode, types=types)]


async def read_bodies(episode, *types):
    return [event.body for event in sorted(await read_events(episode, *types), key=lambda event: event.rank)]


async def read_transcript(episode):
    return (await aio.show(episode)).transcript


async def read_export(episode):
    buffer = io.BytesIO()
    await aio.export_log(episode, buffer)
    return buffer.getvalue()


def is_narrator_turn(request, turn):
    return request.role == "narrator" and f"This is turn {turn} of" in request.prompt
