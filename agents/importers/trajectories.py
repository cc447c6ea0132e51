"""Converts external trajectories into logs that can be read and attributed."""

from collections.abc import Sequence
from typing import Any

from fabula.agents.kind import LIFE
from fabula.agents.life import messages as m
from fabula.agents.messages import Imported
from fabula.bus.log.event_ids import EventFactory
from fabula.bus.log.events import BUS, Event, Start, Status
from fabula.bus.log.history import History
from fabula.bus.log.requests import compute_key
from fabula.bus.storage.export_file import ExportedLog
from fabula.policies.life.outcomes import Signals
from fabula.policies.life.view import Action
from fabula.scenarios.conversion import convert
from fabula.scenarios.life.trajectory import Trajectory


def are_trajectories(documents: Sequence[Any]) -> bool:
    return any(isinstance(document, dict) and "agent_actions" in map(str.lower, document) for document in documents)


def build_trajectory_log(document: Any, source: str) -> ExportedLog:
    trajectory, create_event = convert(document, Trajectory, source), EventFactory().create_event
    signals = convert(trajectory.delayed_outcome, Signals, f"{source}: delayed_outcome")
    header = (Start(cast=LIFE, roles={}), Imported(trajectory.trajectory_id), m.TrajectoryImported(trajectory))
    events: list[Event[Any]] = [create_event(body, BUS, 0) for body in header]
    events.append(create_event(m.UserReply(" ".join(trajectory.visible_contexts)), "user", 1))
    steps = sorted(trajectory.agent_actions, key=lambda step: step.t)
    replies = [("narrator", m.AgentReply(step.content, Action(step.action))) for step in steps]
    ending = [("oracle", m.OutcomeSimulated(signals, ""))] * bool(signals.reported) + [("oracle", m.EpisodeClosed())]
    events += [create_event(body, role, 1, step) for step, (role, body) in enumerate([*replies, *ending], 1)]
    events.append(create_event(Status("completed"), BUS, 1))
    return ExportedLog(compute_key(trajectory)[:12], History(events), {})
