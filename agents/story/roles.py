"""The roles of a story episode, and their built-in actors."""

from fabula.agents.roles import FALL_BACK, PERSON, STOP, Role
from fabula.agents.story.architect import Architect
from fabula.agents.story.artifact import Artifact
from fabula.agents.story.judge import Judge
from fabula.agents.story.memory import Memory
from fabula.agents.story.narrator import Narrator
from fabula.agents.story.oracle import ModelOracle, Oracle
from fabula.agents.story.pacing import ModelPacing, Pacing
from fabula.agents.story.planning import Planning
from fabula.agents.story.user import Person, SimulatedUser
from fabula.bus.log.events import Supervision

STORY_ROLES = {
    "architect": Role({"staged": Architect}, Supervision(then="fall_back"), optional=False),
    "narrator": Role({"narrator": Narrator}, STOP, optional=False),
    "user": Role({"simulated": SimulatedUser, PERSON: Person}, STOP, optional=False),
    "memory": Role({"layered": Memory}, FALL_BACK),
    "pacing": Role({"levels": Pacing, "model": ModelPacing}, FALL_BACK),
    "planning": Role({"reflective": Planning}, FALL_BACK),
    "artifact": Role({"html": Artifact}, FALL_BACK),
    "oracle": Role({"checks": Oracle, "model": ModelOracle}, FALL_BACK),
    "judge": Role({"rubric": Judge}, Supervision(then="fall_back")),
}
