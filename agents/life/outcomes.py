"""Reads an episode's outcome, its feedback and the Critic's finding from its log."""

from fabula.agents.critic import Concluded
from fabula.agents.feedback import FeedbackRead, list_epilogue_messages, list_feedback
from fabula.agents.life.messages import AgentReply, BeliefUpdated, OutcomeSimulated, ViewAssigned
from fabula.agents.life.state import CONVERSATION, LifeState
from fabula.bus.errors import BadInput
from fabula.bus.log.history import History
from fabula.policies.credit.finding import Finding
from fabula.policies.life.feedback_parser import EVENT_STATEMENTS
from fabula.policies.life.outcomes import Signals, merge_signals
from fabula.scenarios.life.domain import Domain
lazy from fabula.policies.life.critic_record import CriticRecord


def build_critic_record(history: History) -> CriticRecord:
    """Build the record from the agent's own events and the feedback. No message with hidden state is read."""
    state = LifeState.from_events(history.messages, (*CONVERSATION, BeliefUpdated))
    actions = [event.body.action for event in history.messages if isinstance(event.body, AgentReply)]
    if not actions or actions[-1].kind != "commit":
        raise BadInput("the agent committed to no plan in this episode, so there is no outcome to attribute")
    signals, texts = get_outcome(history)[0], tuple(list_feedback_texts(history))
    return CriticRecord(state.current_view, state.current_belief, actions[-1], signals, texts)


def get_latest_finding(history: History) -> Finding | None:
    """Return the Critic's last finding, or None if there is none or feedback has arrived since."""
    types = [event.type for event in history.epilogue if event.type in ("concluded", "delayed_feedback")]
    return list_epilogue_messages(history, Concluded)[-1].finding if types[-1:] == ["concluded"] else None


def get_outcome(history: History) -> tuple[Signals, tuple[str, ...]]:
    """Return the signals and the texts. Feedback takes precedence over a simulated user's own report."""
    bodies = (event.body for event in history.messages)
    simulated = [(body.text, body.signals) for body in bodies if isinstance(body, OutcomeSimulated)]
    reports = deduplicate_reports(list_feedback_reports(history)) or simulated
    signal_reports = reports if any(signals.reported for _, signals in reports) else simulated
    return merge_signals(signals for _, signals in signal_reports), tuple(text for text, _ in reports if text)


def list_feedback_reports(history: History) -> list[tuple[str, Signals]]:
    event_ids = (event.id for event in history.epilogue if event.type == "delayed_feedback")
    feedback_by_id = dict(zip(event_ids, list_feedback(history), strict=True))
    causes = (event.cause or "" for event in history.epilogue if event.type == "feedback_read")
    readings = zip(causes, list_epilogue_messages(history, FeedbackRead), strict=True)
    return [(feedback_by_id[cause].text, reading.signals) for cause, reading in readings]


def deduplicate_reports(reports: list[tuple[str, Signals]]) -> list[tuple[str, Signals]]:
    """Keep first occurrences, so that feedback that is delivered twice cannot override later feedback."""
    return list(dict.fromkeys(reports))


def list_feedback_texts(history: History) -> list[str]:
    """Return the feedback texts, and for each of their subjects a sentence that keyword matching always detects."""
    subjects, readings = list_feedback_subjects(history), list_epilogue_messages(history, FeedbackRead)
    mentioned = dict.fromkeys(name for reading in readings for name in reading.about if name in subjects)
    return [*get_outcome(history)[1], *(subjects[name] for name in mentioned)]


def list_feedback_subjects(history: History) -> dict[str, str]:
    """Map each possible subject of feedback on a life episode to a sentence that states it."""
    traits = domain.traits if (domain := find_domain(history)) else {}
    return {name: trait.says[0] for name, trait in traits.items()} | EVENT_STATEMENTS


def find_domain(history: History) -> Domain | None:
    """Return None for a story or an imported trajectory."""
    return next((event.body.view.domain for event in history.messages if isinstance(event.body, ViewAssigned)), None)
