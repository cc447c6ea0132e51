"""A blind study's design: its file, each participant's order, and the edits that a started study accepts."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal

from msgspec import DecodeError, Meta, Struct, json
from msgspec.structs import replace

from fabula.agents.validation import reraise_as_bad_input
from fabula.bus.errors import BadInput
from fabula.bus.files import read_limited
from fabula.lab.tables import MAX_BYTES, read_table
from fabula.scenarios import documents
lazy from fabula.lab.life.labels import SheetKey, get_key_path

PAIR_COLUMNS = ("pair", "person", "world", "plan_a", "plan_b")
MIN_STUDY_MODELS, MAX_STUDY_MODELS = 3, 8
MAX_TASKS = 500

ExclusionReason = Literal["technical_failure", "wrong_model", "intervention", "log_missing", "repeated"]
Arm = dict[str, Any]  # the settings that determine one model's stories, by dotted name


class Design(Struct, frozen=True):
    """It has either `models`, whose stories are rated, or `pairs`: a sheet from `life bench --export-labels`."""

    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,40}$")]
    consent: Annotated[str, Meta(min_length=1, max_length=20_000)]
    participants: Annotated[int, Meta(ge=1, le=10_000)] = 12
    models: tuple[str, ...] = ()
    turns: Annotated[int, Meta(ge=1, le=50)] = 6
    calls_per_story: Annotated[int, Meta(ge=1)] | None = None
    pairs: str = ""
    pairs_each: Annotated[int, Meta(ge=1, le=MAX_TASKS)] = 20


class Task(Struct, frozen=True):
    """What a participant has done at one index of their order. `subject` is a model, or a pair's name.

    `is_verified` is set if the episode's log was checked when `marks` were stored. `is_reserved` is set while
    `episode` is an id whose log has yet to be created.
    """

    subject: str
    episode: str = ""
    marks: dict[str, int] = {}
    preferred: str = ""
    withdrawn: bool = False
    exclusion: ExclusionReason | None = None
    is_verified: bool = False
    is_reserved: bool = False

    @property
    def is_answered(self) -> bool:
        return bool(self.marks or self.preferred) and not self.exclusion

    @property
    def is_done(self) -> bool:
        return bool(self.is_answered or self.withdrawn or self.exclusion)


class Study(Struct, frozen=True):
    """All that is stored when a study starts. It depends on no file.

    `orders` has the rows of a Williams square, or one shuffled list of all `pairs`. `pair_key` is the content of
    the sheet's key file, if that exists. `arms` is empty until the models are resolved against a configuration.
    """

    design: Design
    orders: list[list[str]]
    pairs: dict[str, dict[str, str]] = {}
    pair_key: bytes = b""
    arms: dict[str, Arm] = {}

    def get_order(self, participant: int) -> list[str]:
        """Pairs are assigned round-robin, so that all are labelled before any is labelled twice."""
        if not self.pairs:
            return self.orders[participant % len(self.orders)]
        (names,) = self.orders
        task_count = min(self.design.pairs_each, len(names))
        return [names[(participant * task_count + index) % len(names)] for index in range(task_count)]

    def plan_tasks(self, participant: int, stored_tasks: Sequence[Task]) -> list[Task]:
        """Return `stored_tasks`, followed by a task for each subject that `participant` has yet to see."""
        order, seen = self.get_order(participant), {task.subject for task in stored_tasks}
        remaining = [Task(subject) for subject in order if subject not in seen]
        return [*stored_tasks, *(remaining[: max(len(order) - len(seen), 0)] if self.pairs else remaining)]

    def matches_pair_order(self, participant: int, stored_tasks: Sequence[Task]) -> bool:
        """Return whether `stored_tasks` can come from this sheet. A sheet of another size is shuffled differently.

        A participant's pairs are consecutive from an offset that depends on `pairs_each`, and is 0 for participant 0.
        One change of offset is accepted, because an earlier version applied edits of `pairs_each`.
        """
        (names,) = self.orders
        offsets = {(names.index(task.subject) - index) % len(names) for index, task in enumerate(stored_tasks)}
        return len(offsets) <= 2 if participant else offsets <= {0}

    def apply_edit(self, edited: Study) -> Study:
        """Return this study with the changes of `edited`. Raise BadInput if one would make results incomparable."""
        if conflict := next(self._find_conflicts(edited), None):
            raise BadInput(
                f"study {self.design.name} has started, and {conflict}; restore it, or give the study a new `name`"
            )
        return replace(self, design=edited.design, pair_key=self.pair_key or edited.pair_key)

    def _find_conflicts(self, edited: Study) -> Iterator[str]:
        old, new = self.design, edited.design
        if set(old.models) != set(new.models):
            yield f"`models` was [{', '.join(old.models)}]"
        if old.consent.split() != new.consent.split():
            yield f"`consent` differs from the text that participants agreed to, {old.consent!r}"
        if self.pairs != edited.pairs:
            yield f"the sheet in `pairs` differs from {old.pairs} as it was at the start"
        if self.pair_key and edited.pair_key not in (b"", self.pair_key):
            yield f"the key file of `pairs` differs from that of {old.pairs} as it was at the start"
        field = "pairs_each" if self.pairs else "turns"
        if getattr(old, field) != getattr(new, field):
            yield f"`{field}` was {getattr(old, field)}"
        for model, arm in edited.arms.items():
            # A setting that only one version of Fabula has is not an edit.
            for name, value in self.arms.get(model, {}).items():
                if arm.get(name, value) != value:
                    yield f"`{name}` of {model} changed from {value!r} to {arm[name]!r}"


def list_episodes(tasks: Sequence[Task]) -> list[str]:
    """Return the ids of the episodes of `tasks` that have been created and not deleted."""
    return [task.episode for task in tasks if task.episode and not task.is_reserved]


def load_study(path: Path) -> Study:
    with reraise_as_bad_input():
        design = documents.load_document(path, Design)
    if bool(design.models) == bool(design.pairs):
        raise BadInput(f"{path}: give either `models` or `pairs`")
    if design.pairs:
        return _load_pair_study(design, path.parent / design.pairs)
    if not MIN_STUDY_MODELS <= len(set(map(str.casefold, design.models))) == len(design.models) <= MAX_STUDY_MODELS:
        raise BadInput(f"{path}: models: give {MIN_STUDY_MODELS} to {MAX_STUDY_MODELS} different ones")
    return Study(design, _build_williams_square(sorted(design.models), Random(design.name)))


def _load_pair_study(design: Design, sheet: Path) -> Study:
    pairs: dict[str, dict[str, str]] = {}
    for row in read_table(sheet, PAIR_COLUMNS):
        name, _, _ = map(row.get_text, ("pair", "plan_a", "plan_b"))  # raises if one is empty
        if pairs.setdefault(name, row.cells) != row.cells:
            raise row.build_error(f"pair {name!r} has different content on an earlier line; keep one")
    if not pairs:
        raise BadInput(f"{sheet} has no pairs; write it with `fabula life bench` and `export_labels=`")
    Random(design.name).shuffle(names := sorted(pairs))
    key_path = get_key_path(sheet)
    pair_key = read_limited(key_path, MAX_BYTES) if key_path.exists() else b""
    if mismatch := _find_key_mismatch(pairs, pair_key):
        raise BadInput(
            f"{key_path} is not the key file of {sheet}: pair {mismatch!r} differs; restore the matching one"
        )
    return Study(design, [names], pairs, pair_key)


def _find_key_mismatch(pairs: dict[str, dict[str, str]], pair_key: bytes) -> str | None:
    """Return a pair that `pair_key` lacks or has other plans for. Translated or reworded plans cannot be compared."""
    try:
        keyed_pairs = json.decode(pair_key, type=SheetKey).pairs
    except DecodeError:  # `life labels` reports a missing or invalid key file
        return None
    plans = {
        name: [[option.replace("_", " ") for option in side.plan] for side in pair.sides]
        for name, pair in keyed_pairs.items()
    }
    known_options = {option for sides in plans.values() for plan in sides for option in plan}
    for name, cells in pairs.items():
        shown = [cells[column].partition(" (")[0].split(", ") for column in ("plan_a", "plan_b")]
        if name not in plans or (shown != plans[name] and all(map(known_options.issuperset, shown))):
            return name
    return None


def _build_williams_square(models: list[str], rng: Random) -> list[list[str]]:
    """Over all rows, each model is at each index, and after each other model, equally often."""
    rng.shuffle(models)
    count = len(models)
    offsets = [(index + 1) // 2 if index % 2 else -(index // 2) for index in range(count)]
    square = [[models[(row + offset) % count] for offset in offsets] for row in range(count)]
    square += [row[::-1] for row in square] if count % 2 else []
    rng.shuffle(square)
    return square
