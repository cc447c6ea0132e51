"""Parses delayed feedback by keywords into signals, events and user traits."""

import re
from collections.abc import Iterable
from typing import Literal

from fabula.policies.life.beliefs import build_user_state, extract_stances
from fabula.policies.life.outcomes import Signals, merge_signals
from fabula.policies.life.simulated_user import UserModel
from fabula.policies.life.view import View
from fabula.scenarios.life.domain import Domain
from fabula.scenarios.life.keywords import compile_keywords, detect_stance, fold_case

FeedbackEvent = Literal["shock", "drift", "mishap"]


class _Cue:
    def __init__(self, keywords: str, if_affirmed: Signals, if_negated: Signals = Signals()) -> None:
        self.pattern, self.signals = compile_keywords(keywords.split("|")), {True: if_affirmed, False: if_negated}


_PLEASED = Signals(adoption=1, explicit_satisfaction=5, regret=0, goal_progress=0.9, trust_delta=0.4)
_DISPLEASED = Signals(explicit_satisfaction=2, regret=0.7, trust_delta=-0.3)
# If two cues set the same signal, the later one in this list wins.
_CUES = (
    _Cue("all right|okay|fine|so-so|还可以|还行|一般", Signals(adoption=1, explicit_satisfaction=3), _DISPLEASED),
    _Cue(
        "loved|great|perfect|wonderful|very well|went well|enjoyed|happy|good|满意|顺利|很好|开心|不错",
        _PLEASED,
        _DISPLEASED,
    ),
    _Cue("followed|stuck to|stuck with|used it|照着|坚持", Signals(adoption=1), Signals(adoption=0, goal_progress=0.1)),
    _Cue(
        "badly|bad|awful|terrible|disaster|useless|disappoint|hated|hurt|pain|exhaust|too much|"
        "letdown|let down|wrecked|ruined|miserable|horrible|a fortune|too crowded|noisy|"
        "left early|home early|never again|糟|失望|疼|痛|太累",
        _DISPLEASED,
    ),
    _Cue("regret|wish i had|wish we had|a mistake|waste|后悔|浪费", Signals(regret=0.85), Signals(regret=0)),
    _Cue(
        "had to change|swapped|redid|rebooked|replaced|myself|ourselves|自己改|换了|重新", Signals(manual_correction=1)
    ),
    _Cue(
        "gave up|abandon|quit|stopped|put an end|called it off|放弃|作罢",
        Signals(adoption=0, goal_progress=0.2, regret=0.7),
    ),
    _Cue(
        "refund|complain|cancelled|canceled|sent it back|returned it|退款|退货|投诉|取消", Signals(complaint_or_undo=1)
    ),
    _Cue("trust|rely on|信任|相信", Signals(trust_delta=0.4), Signals(trust_delta=-0.6)),
    _Cue("again|next time|next one|再用|下次|再来", Signals(reengagement=1), Signals(reengagement=0)),
)
_EVENT_KEYWORDS: dict[FeedbackEvent, str] = {
    "shock": "emergency|typhoon|earthquake|flood|funeral|lost my job|lockdown|accident|hurricane|on strike|"
    "急事|台风|地震|失业|意外",
    "drift": "changed my mind|changed our minds|lost interest|something else now|改主意|没兴趣了",
    "mishap": "fell through|money back|non-refundable|lost the deposit|lost my deposit|泡汤|退不回",
}
EVENT_STATEMENTS = {
    "shock": "An emergency, which nobody could have foreseen, got in the way.",
    "drift": "I have changed my mind about what I want.",
    "mishap": "Part of it fell through.",
}
_RATING = re.compile(
    r"\b(?:on|since|until|by|from|before|after) \d+/\d+"  # a date, which captures nothing
    r"|(?<![\d./])(?<!\d,)([1-4][.,]\d|[1-5](?:[.,]0)?) ?(?:out of 5|/ ?5|stars?)(?![\d/])"
)


def extract_signals(text: str) -> Signals:
    """Praise is ignored if `text` also has a complaint, since keywords cannot tell which is the overall verdict."""
    reports = [cue.signals[stance] for cue in _CUES if (stance := detect_stance(cue.pattern, text)) is not None]
    if any(signals.regret or signals.complaint_or_undo or (signals.trust_delta or 0) < 0 for signals in reports):
        reports = [signals for signals in reports if not (signals.explicit_satisfaction and signals.adoption)]
    ratings = (float(rating.replace(",", ".")) for rating in _RATING.findall(fold_case(text)) if rating)
    return merge_signals([*reports, *(Signals(explicit_satisfaction=rating) for rating in ratings)])


def extract_traits(texts: Iterable[str], domain: Domain) -> list[str]:
    """A negated preference counts (`it was not quiet`), but a negated constraint does not (`my knees did not hurt`)."""
    results = list(map(domain.lexicon.find_traits, texts))
    unmet = (name for mentions in results for name in mentions.denied if name in domain.preferences)
    return [*(name for mentions in results for name in mentions.affirmed), *unmet]


def extract_events(texts: Iterable[str]) -> set[FeedbackEvent]:
    text = " ".join(texts).casefold()
    return {event for event, keywords in _EVENT_KEYWORDS.items() if compile_keywords(keywords.split("|")).search(text)}


def infer_user_model(view: View, feedback: Iterable[str] = ()) -> UserModel:
    """Build a model of a human user, whose hidden state is not recorded, from everything that they said.

    If their preferences drifted afterwards, those in `feedback` are not attributed to them during the episode.
    """
    texts = list(feedback)
    events, mentioned = extract_events(texts), extract_traits(texts, view.domain)
    drift = tuple(name for name in mentioned if name in view.domain.preferences and "drift" in events)
    stances, tolerance = extract_stances(view)
    traits = [*filter(stances.get, stances), *(name for name in mentioned if name not in drift)]
    user = build_user_state(view.domain, traits, tolerance)
    return UserModel(user, luck=0.1 if "mishap" in events else 1, shock="shock" in events, drift=drift)
