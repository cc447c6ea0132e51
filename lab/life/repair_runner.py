"""Turns a finding into targeted examples, and those into habits that pass a regression gate."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from fabula.agents.cast import get_settings
from fabula.agents.life.issues import resolve_habits
from fabula.agents.life.outcomes import build_critic_record, get_latest_finding
from fabula.agents.life.settings import LifeSettings
from fabula.agents.validation import validate_names
from fabula.bus.errors import BadInput
from fabula.engine.config import ConfigSource
from fabula.engine.logs import LogSource, is_imported
from fabula.engine.runtime import open_runtime
from fabula.engine.transfer import load_parent
from fabula.lab.experiments.attribution import attribute
from fabula.policies.life.factors import FACTORS
from fabula.policies.life.habits import Habits
lazy from fabula.lab.life import repairs
lazy from fabula.lab.life.repairs import Repair


async def life_repair(
    episode: LogSource,
    *,
    causes: Iterable[str] = (),
    habits: str | Path | Habits | None = None,
    config: ConfigSource = None,
) -> Repair:
    """Update the habits that caused the outcome of the life `episode`, unless other issues would regress.

    `causes` default to the Critic's finding, which is computed with `config` if the log has none. The updates apply to
    `habits`, which default to the episode's. Return the updates and the new habits. Raise BadInput if the episode is
    of another kind or imported, or if `causes` is empty and the finding needs human review.
    """
    factors = validate_names(causes, FACTORS, "factor", "`causes=`")
    async with open_runtime() as runtime:
        log = await load_parent(runtime, episode)
        settings = get_settings(start := log.history.get_start(log.history.last_turn))
        if not isinstance(settings, LifeSettings) or is_imported(log.history):
            raise BadInput(f"episode {log.episode} is not a life episode that ran here, so it has no habits to repair")
        record = build_critic_record(log.history)
        if not factors:
            finding = get_latest_finding(log.history) or await attribute(log.episode, config=config)
            if finding.needs_human_review or not set(finding.causes) <= set(FACTORS):
                reason = finding.review_summary or "its latest finding is on other factors"
                raise BadInput(f"the Critic is not sure of the cause: {reason}. To override it, give `causes=`")
            factors = finding.causes
    base = settings.habits if habits is None else resolve_habits(habits, record.view.domain)
    roles = [role for role in ("memory", "pacing", "planning") if start.roles[role].actor != "rules"]
    return await asyncio.to_thread(repairs.build_repair, log.episode, record, factors, settings.habits, base, roles)
