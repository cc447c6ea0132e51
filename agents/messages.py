"""The messages of a story episode, in the order in which they first occur."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from fabula.bus.log.events import Message
from fabula.policies.story import rubric
from fabula.policies.story.pacing import Level
from fabula.scenarios.persona import Boundary, Persona

Signal = Literal["none", "refusal", "slow", "danger"]


class Vital(Message, frozen=True):
    is_vital: ClassVar[bool] = True


class Imported(Vital, frozen=True):
    """Marks an episode imported from another tool. Its log has only the dialogue."""

    source: str

    def headline(self) -> dict[str, Any]:
        return {"title": self.source, "replayable": False}


class Brief(Vital, frozen=True):
    """The user's initial request. If `language` is empty, the story uses the language of `seed`."""

    seed: str
    profile: str = ""
    boundaries: tuple[Boundary, ...] = ()
    keywords: tuple[str, ...] = ()
    language: str = ""

    def headline(self) -> dict[str, Any]:
        return {"turns": 0}


class PersonaGiven(Vital, frozen=True):
    """Delivered to the simulated user and the Judge only, never to the actors that write the story."""

    persona: Persona

    def headline(self) -> dict[str, Any]:
        return {"persona": self.persona.id}


class Intake(Vital, frozen=True):
    questions: tuple[str, ...]
    keywords: tuple[str, ...]


class IntakeAnswered(Vital, frozen=True):
    answers: tuple[tuple[str, str], ...] = ()  # question and answer
    keywords: tuple[str, ...] = ()


class Foundation(Vital, frozen=True):
    title: str
    premise: str
    theme: str
    objective: str

    def headline(self) -> dict[str, Any]:
        return {"title": self.title}


class Setting(Vital, frozen=True):
    place: str
    period: str
    atmosphere: str
    elements: tuple[str, ...]


class Character(Struct, frozen=True):
    name: str
    role: str
    personality: str
    motive: str
    voice: str


class Characters(Vital, frozen=True):
    protagonist: Character
    others: tuple[Character, ...]


class StoryAct(Struct, frozen=True):
    purpose: str
    beat: str
    climax: str


class Outline(Vital, frozen=True):
    acts: tuple[StoryAct, ...]
    final: bool = False


class Review(Vital, frozen=True):
    scores: dict[str, int]
    advice: str


class World(Vital, frozen=True):
    """The Architect's final output. `secrets` are never shown to the user."""

    foundation: Foundation
    setting: Setting
    characters: Characters
    acts: tuple[StoryAct, ...]
    secrets: tuple[str, ...]


class Line(Struct, frozen=True):
    speaker: str
    text: str


ChangeKind = Literal["reveal", "place", "relationship", "goal", "escalation", "act"]


class Change(Struct, frozen=True):
    kind: ChangeKind
    what: str


class Reply(Vital, frozen=True):
    """The story's response to the user. The opening scene is the reply of turn 0."""

    fixed_fields: ClassVar[tuple[str, ...]] = ("turn", "finale")

    turn: int
    narration: str
    lines: tuple[Line, ...] = ()
    choices: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()
    user_signal: Signal = "none"
    finale: bool = False
    stand_in: bool = False

    def headline(self) -> dict[str, Any]:
        return {"turns": self.turn} | ({"stand_in": True} if self.stand_in else {})


class Ended(Vital, frozen=True):
    """Sent after the finale, to trigger the actors that run at the end."""

    ends_episode: ClassVar[bool] = True

    def headline(self) -> dict[str, Any]:
        return {"ending": "finale"}


class Said(Message, frozen=True):
    """The user's input. `choice` is the 1-based number of the selected choice, if any.

    `stand_in` is True if a model wrote it in a fork, as a substitute for the person who played.
    """

    opens_turn: ClassVar[bool] = True

    text: str
    choice: int | None = None
    wants_ending: bool = False
    stand_in: bool = False

    def headline(self) -> dict[str, Any] | None:
        return {"user_stand_in": True} if self.stand_in else None


class Aside(Message, frozen=True):
    """The simulated user's private `note` on a turn, and the signal that its persona's script prescribed."""

    note: str
    scripted: Signal = "none"


class Left(Message, frozen=True):
    opens_turn: ClassVar[bool] = True
    ends_episode: ClassVar[bool] = True

    text: str = ""
    by_person: bool = False
    stand_in: bool = False

    def headline(self) -> dict[str, Any]:
        return {"ending": "left"} | ({"user_stand_in": True} if self.stand_in else {})


class Profile(Struct, frozen=True):
    needs: str = ""
    tone: str = ""
    boundaries: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()


class StoryState(Struct, frozen=True):
    just_happened: str = ""
    goal: str = ""
    tensions: tuple[str, ...] = ()
    clues: tuple[str, ...] = ()
    turning_point: str = ""
    facts: tuple[str, ...] = ()


Engagement = Literal["steady", "rising", "falling"]


class JourneyStep(Struct, frozen=True):
    turn: int
    did: str
    engagement: Engagement


class Remembered(Message, frozen=True):
    """Memory's three layers, and the rolling summary of the story up to `summary_turn`."""

    profile: Profile = Profile()
    story: StoryState = StoryState()
    journey: tuple[JourneyStep, ...] = ()
    summary: str = ""
    summary_turn: int = 0


class Plan(Message, frozen=True):
    """Advice for the next turn. `artifact`, if not empty, describes an artifact to generate now."""

    tensions: tuple[str, ...]
    interests: tuple[str, ...]
    strategy: str
    pacing: Literal["steady", "linger", "quicken"]
    artifact: str = ""


class Pace(Message, frozen=True):
    """The pacing required of the reply at `turn`, unless the user resists."""

    turn: int
    level: Level
    stagnation: tuple[str, ...] = ()
    pressing: bool = False


class ShiftMissed(Message, frozen=True):
    reports_fault: ClassVar[bool] = True

    turn: int


class Tags(Struct, frozen=True):
    base_type: str
    visual_style: str
    content: str
    interaction: str


class ArtifactMade(Message, frozen=True):
    """`html` is untrusted model output, and must only be displayed in a sandbox. `text` is its plain-text content."""

    title: str
    text: str
    html: str
    tags: Tags
    likeness: float


class ArtifactUsed(Message, frozen=True):
    title: str
    action: str


Check = Literal[
    "speaker_outside_cast",
    "repeated_choice",
    "missed_shift",
    "boundary_term",
    "pushed_on",
    "pushed_on_when_forced",
    "ignored_exit",
]


class Finding(Message, frozen=True):
    reports_fault: ClassVar[bool] = True

    check: Check
    turn: int
    detail: str


class Checked(Message, frozen=True):
    """The failure count of each Oracle check."""

    failures: dict[str, int]

    def headline(self) -> dict[str, Any]:
        return {"checks": self.failures}


class Flaw(Struct, frozen=True):
    label: rubric.FailureLabel
    turn: int
    quote: str


class Judged(Message, frozen=True):
    """`unverified_flaws` counts the labels that were dropped because their quote is not in the story."""

    dimensions: dict[str, int]
    assessment: str
    flaws: tuple[Flaw, ...]
    unverified_flaws: int
    judge: str
    stand_in: bool

    def __post_init__(self) -> None:
        if any(self.dimensions.get(name) not in range(1, 6) for name in rubric.DIMENSIONS):
            raise ValueError("each of the 11 dimensions needs a score from 1 to 5")

    def headline(self) -> dict[str, Any]:
        means = {"story_q": rubric.compute_story_q(self.dimensions), "ux": rubric.compute_ux(self.dimensions)}
        source = {"judge": self.judge, "stand_in": self.stand_in}
        return {"scores": means | {"dimensions": self.dimensions} | source}


STORY_MESSAGES = tuple(
    kind
    for kind in list(globals().values())
    if isinstance(kind, type) and issubclass(kind, Message) and kind not in (Message, Vital)
)
BUILDING_STAGES: dict[type, str] = {
    Setting: "the setting",
    Characters: "the characters",
    Outline: "the acts",
    Review: "a review",
}
