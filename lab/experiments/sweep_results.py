"""Reads a sweep's stored episodes and verdicts."""

import asyncio
import logging

from fabula.agents.kind import STORY
from fabula.agents.messages import Judged
from fabula.agents.registry import get_codec
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.runtime import open_runtime
lazy from fabula.lab.experiments.sweep_plan import SweepPlan, SweepSource
lazy from fabula.lab.experiments.sweep_report import StoryRecord, SweepReport, build_sweep_report


async def report(path: SweepSource, *, config: ConfigSource = None) -> SweepReport:
    """Return the leaderboard, judge calibration, failures and costs of the sweep `path` so far. It calls no model.

    `path` and `config` are as in `sweep`. Raise BadInput if the file is invalid, or no episode has been scored.
    """
    plan, codec, records = SweepPlan(path, load_config(config)), get_codec(STORY), []
    async with open_runtime() as runtime:
        plan = await plan.match_stored(runtime.store)
        if count := len(plan.ids_without_servers):
            logging.getLogger("fabula").warning("Fabula 0.1 stored %d of these episodes, and not their servers.", count)
        for story in plan.all_stories:
            episode, verdicts = story.cell.episode, dict[str, Judged | None].fromkeys(story.verdicts)
            stored = await runtime.store.read_summaries([episode, *story.verdicts.values()])
            for judge, fork in story.verdicts.items():
                events = await runtime.store.read_events(fork, codec) if fork in stored else []
                verdicts[judge] = next((event.body for event in events if isinstance(event.body, Judged)), None)
            history = await runtime.store.read_history(episode, codec) if episode in stored else None
            status = stored[episode].status if history else "not run"
            records.append(StoryRecord.from_history(story.cell, status, history, verdicts))
    return await asyncio.to_thread(build_sweep_report, plan.name, records, plan.model_ids)
