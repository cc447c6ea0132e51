"""Exports failed life episodes for human review, and reads the reviews back."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fabula.agents.kind import LIFE
from fabula.agents.life.messages import OutcomeSimulated
from fabula.agents.life.outcomes import get_latest_finding, get_outcome
from fabula.agents.registry import get_codec
from fabula.agents.transcript import build_transcript
from fabula.agents.validation import ensure_list
from fabula.bus.errors import BadInput
from fabula.bus.storage.episode_names import EpisodeName
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.files import check_new_sheet_path, write_private_file
from fabula.engine.runtime import open_runtime
from fabula.policies.life.outcomes import Signals, Weights, compute_utility
lazy from fabula.lab.life import reviews
lazy from fabula.lab.life.reviews import Agreement

_MAX_SCANNED_EPISODES = 2_000
_FAILURE_UTILITY_THRESHOLD = 0.2
_NEUTRAL_SATISFACTION = 3


async def life_failures(
    out: str | Path, episodes: Iterable[EpisodeName] = (), *, config: ConfigSource = None
) -> list[str]:
    """Write the new CSV `out` for human review of `episodes`, and return their ids.

    The default is the recent life episodes with a bad outcome under the utility weights of `config`. Raise BadInput if
    there are none, if `out` exists, or if one of `episodes` is not a completed life episode.
    """
    check_new_sheet_path(out)
    weights, failures = load_config(config).utility, []
    async with open_runtime() as runtime:
        store = runtime.store
        requested = dict([await store.find(name) for name in ensure_list(episodes)])
        for episode, summary in (requested or await store.list_summaries(_MAX_SCANNED_EPISODES)).items():
            if summary.cast != LIFE or summary.status != "completed" or "verdict" not in summary.headline:
                if requested:
                    raise BadInput(f"episode {episode} is not a life episode that ran here and ended with a plan")
                continue
            history = await store.read_history(episode, get_codec(LIFE))
            signals, feedback_texts = get_outcome(history)
            if requested or _is_failure(signals, weights):
                messages = (event for event in history.messages if not isinstance(event.body, OutcomeSimulated))
                failures.append((episode, build_transcript(messages), feedback_texts, signals.reported))
    if not failures:
        raise BadInput("no life episode has a bad outcome; name some episodes")
    write_private_file(out, [reviews.format_review_sheet(failures).encode("utf-8-sig")])
    return [episode for episode, *_ in failures]


def _is_failure(signals: Signals, weights: Weights) -> bool:
    """Satisfaction has no weight in the utility, so it decides only if no weighted signal was reported."""
    if (value := compute_utility(signals, weights)) is not None:
        return value < _FAILURE_UTILITY_THRESHOLD
    return signals.explicit_satisfaction is not None and signals.explicit_satisfaction < _NEUTRAL_SATISFACTION


async def life_reviews(path: str | Path) -> Agreement:
    """Return the agreement between the Critic's replay findings and the labels in `path`, from `life_failures`.

    Raise BadInput if the sheet has no label, or an invalid one.
    """
    sheet_reviews, findings = reviews.read_reviews(Path(path)), {}
    async with open_runtime() as runtime:
        for name in {review.episode for review in sheet_reviews}:
            with suppress(BadInput):  # an episode that is not stored is reported as unattributed
                history = await runtime.store.read_history(await runtime.store.resolve(name), get_codec(LIFE))
                if (finding := get_latest_finding(history)) and finding.shapley:
                    findings[name] = finding
    return reviews.compute_agreement(sheet_reviews, findings)
