"""Parses the options that give an experiment its tasks or episodes."""

from pathlib import Path

from fabula.bus.errors import BadInput
lazy from fabula.engine.episode_filter import Filter


def select_tasks(task: list[str] | None, tasks: Path | None) -> list[str] | Path | None:
    if task and tasks:
        raise BadInput("--task and --tasks are mutually exclusive; give one")
    return tasks or task or None


def select_sources(episodes: list[str] | None, where: list[str] | None) -> list[str] | Filter | None:
    if episodes and where:
        raise BadInput("--where selects the episodes, so name none")
    return Filter(" ".join(str(Filter.parse(text)) for text in where)) if where else episodes or None
