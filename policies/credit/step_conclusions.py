"""Builds a Finding from a search over the steps of a team or a program."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from fabula.policies.credit.cause_posterior import NO_PIN, CausePosterior, Causes, predict_failures
from fabula.policies.credit.cause_search import OutlierSearch, SearchResult, find_recurring_cause, list_evidence
from fabula.policies.credit.finding import NO_SINGLE_CAUSE, Culprit, Finding
from fabula.policies.credit.gain_estimate import estimate_gain

_REVIEW_CONFIDENCE = 0.7
_MIN_CANDIDATE_PROBABILITY, _MAX_CANDIDATES = 0.1, 5
_STOP_NOTES = {
    "budget": "the budget ended before the search did; raise it",
    "failures": "the search stopped, because the replays kept failing",
}
_AMBIGUOUS_NOTE = "the replays do not single out a step"
_SENSITIVE_NOTE = "the answer depends on how the failed replays would have scored"
_OUTLIER_NOTE = (
    "{event} is named because its result is an outlier that changed the wrong answer, but no replay shows that it "
    "causes the failure alone"
)
_RECURRENCE_NOTE = (
    "only {passed} of {total} replays that sampled {event} again scored better, so its prompt, tool, model or task "
    "makes that result likely, and sampling it again is no fix"
)
_PERSISTENT_NOTE = (
    "no replay scored better, so either the outcome is not a failure, or a prompt, a tool, the model or the task is "
    "wrong in every sample; replace a role with another agent or model to test it"
)


def attribute_to_steps(search: SearchResult, suspects: Sequence[Culprit]) -> Finding:
    """`suspects` describes each suspect of the search's graph."""
    posterior = _compute_posterior(search)
    answer, probabilities = posterior.select_causes(), posterior.compute_step_probabilities()
    recurrence, recurrence_notes = find_recurring_cause(search.graph, search.results, answer), []
    if recurrence and recurrence.is_repaired:
        answer = answer._replace(
            suspects=[len(search.graph.steps) + search.graph.repairable.index(recurrence.step_index)]
        )
    elif recurrence:
        counts = {"passed": sum(recurrence.plain), "total": len(recurrence.plain)}
        recurrence_notes = [_RECURRENCE_NOTE.format(event=suspects[recurrence.step_index].event, **counts)]
    outliers = OutlierSearch(search.graph, search.results, answer).get_outlier()
    probabilities[outliers.suspects] = np.maximum(probabilities[outliers.suspects], outliers.confidence)
    culprits = [_add_effect(suspects[index], index, search, answer) for index in answer.suspects]
    culprits += [suspects[index] for index in outliers.suspects]
    outlier_notes = [_OUTLIER_NOTE.format(event=suspects[index].event) for index in outliers.suspects]
    note = "; ".join(filter(None, [_explain_review(search, answer), *recurrence_notes, *outlier_notes]))
    candidates = _list_candidates(search, [*answer.suspects, *outliers.suspects], probabilities) if note else []
    by_role = dict.fromkeys((suspect.role for suspect in suspects), 0.0)
    for suspect, probability in zip(suspects, probabilities.tolist(), strict=False):
        by_role[suspect.role] += probability
    cause_probability = 1 - posterior.no_cause_probability
    shares = {role: cause_probability * value / (probabilities.sum() or 1) for role, value in by_role.items()}
    shares[NO_SINGLE_CAUSE] = 1 - cause_probability
    first_by_role = {culprit.role: culprit for culprit in reversed(culprits)}
    return Finding(
        causes=list(dict.fromkeys(culprit.role for culprit in culprits)),
        responsibility={name: round(float(share), 4) for name, share in Counter(shares).most_common()},
        chances={role: round(min(value, cause_probability), 4) for role, value in by_role.items()},
        preventability={role: item.effect for role, item in first_by_role.items() if item.effect is not None},
        preventability_intervals={role: item.interval for role, item in first_by_role.items() if item.interval},
        culprit=culprits[0] if culprits else None,
        culprits=culprits,
        needs_all_corrections=len(culprits) > 1 and not answer.needs_all,
        candidates=[suspects[index] for index in candidates],
        controllability=round(cause_probability, 4),
        confidence=round(answer.confidence * outliers.confidence, 4),
        needs_human_review=bool(note),
        note=note + _describe_candidates([suspects[index] for index in candidates]),
    )


def _compute_posterior(search: SearchResult, *, failed_as_passed: bool | None = None) -> CausePosterior:
    return CausePosterior(search.graph, list_evidence(search.graph, search.results, failed_as_passed=failed_as_passed))


def _add_effect(culprit: Culprit, suspect: int, search: SearchResult, answer: Causes) -> Culprit:
    """Compare the runs that have the answer's cause with those that have neither it nor `suspect`."""
    evidence = list_evidence(search.graph, search.results)
    pins = np.array([item.unproven_pin for item in evidence])
    kept = np.array([item.kept for item in evidence])[rows := pins == NO_PIN]
    gains = np.array([0, *(result.gain for result in search.results if result.is_evidence)])[rows]
    has_cause = predict_failures(kept, pins[rows], np.array([answer.suspects]), np.array([answer.needs_all]))[:, 0]
    if not (corrected := gains[~has_cause & ~kept[:, suspect]].tolist()):
        return culprit
    effect, interval = estimate_gain(corrected, gains[has_cause].tolist())
    return replace(culprit, effect=effect, interval=interval)


def _explain_review(search: SearchResult, answer: Causes) -> str:
    """Return why a person should review `answer`, or an empty string."""
    if search.stopped != "settled":
        return _STOP_NOTES[search.stopped]
    if any(result.gain is None for result in search.results) and any(
        _compute_posterior(search, failed_as_passed=has_passed).select_causes().suspects != answer.suspects
        for has_passed in (False, True)
    ):
        return _SENSITIVE_NOTE
    if not any(result.is_evidence and (result.gain or 0) > 0 for result in search.results):
        return _PERSISTENT_NOTE
    return "" if answer.suspects and answer.confidence >= _REVIEW_CONFIDENCE else _AMBIGUOUS_NOTE


def _list_candidates(search: SearchResult, culprits: list[int], probabilities: np.ndarray) -> list[int]:
    """Return the other probable steps, and with no answer, the tool errors that every replay repeated."""
    steps, named = search.graph.steps, search.graph.suspect_steps[culprits].tolist()
    repeated = {index for result in search.results for index in result.comparison.repeated}
    repeated -= {index for result in search.results for index in result.comparison.changed}
    errors = [] if named else [index for index in sorted(repeated) if steps[index].is_error]
    ranking = np.argsort(-probabilities, kind="stable").tolist()
    probable = [index for index in ranking if probabilities[index] >= _MIN_CANDIDATE_PROBABILITY and index not in named]
    return list(dict.fromkeys([*probable, *errors]))[:_MAX_CANDIDATES]


def _describe_candidates(candidates: Sequence[Culprit]) -> str:
    names = (f"{item.event} ({f'the tool {item.tool}' if item.tool else item.role})" for item in candidates)
    return f". Candidates: {', '.join(names)}" if candidates else ""
