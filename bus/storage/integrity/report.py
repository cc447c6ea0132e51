"""The result of an integrity check."""

import re
from typing import Literal

from msgspec import Struct

from fabula.bus.display import ShortRepr

ProblemKind = Literal["log", "head", "torn_commit", "text", "unused_text", "file", "stale_file", "index", "deletion"]


class Problem(Struct, frozen=True):
    """`subject` is an episode's id, a tree's id or a path."""

    kind: ProblemKind
    subject: str
    detail: str
    repaired: bool


class IntegrityReport(ShortRepr, Struct):
    """`episodes` counts the verified episodes, and `elsewhere` those skipped as archived in another directory."""

    episodes: int = 0
    elsewhere: int = 0
    problems: list[Problem] = []

    @property
    def ok(self) -> bool:
        return all(problem.repaired for problem in self.problems)

    def add(self, kind: ProblemKind, subject: object, detail: object, *, repaired: bool = False) -> None:
        """Add a problem. A leading `subject` in `detail` is replaced by "it", so that the subject appears once."""
        text = re.sub(rf"\A{re.escape(str(subject))} ", "it ", str(detail))
        self.problems.append(Problem(kind, str(subject), text, repaired))
