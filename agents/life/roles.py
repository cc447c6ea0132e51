"""The actors that can fill each role of a life episode."""

from fabula.agents.life import architect, artifact, judge, memory, narrator, oracle, pacing, planning, user
from fabula.agents.life.prompted_policies import FullHistory, Metamorphic, RetrievalMemory, StaticProfile, ZeroShot
from fabula.agents.life.react import React
from fabula.agents.roles import FALL_BACK, PERSON, STOP, Role

RULES = "rules"
PROMPTED_POLICIES: dict[str, type[planning.Planning]] = {
    "full_history": FullHistory,
    "zero_shot": ZeroShot,
    "static_profile": StaticProfile,
    "retrieval_memory": RetrievalMemory,
    "metamorphic": Metamorphic,
    "react": React,
}
_PLANNERS = {**planning.BASELINE_POLICIES, RULES: planning.Planning, **PROMPTED_POLICIES}

LIFE_ROLES = {
    "architect": Role({RULES: architect.Architect, "model": architect.ModelArchitect}, STOP, optional=False),
    "narrator": Role({RULES: narrator.Narrator, "model": narrator.ModelNarrator}, FALL_BACK, optional=False),
    "user": Role({RULES: user.SimulatedUser, "model": user.ModelUser, PERSON: user.Person}, STOP, optional=False),
    "memory": Role({RULES: memory.Memory, "model": memory.ModelMemory}, FALL_BACK, optional=False),
    "pacing": Role({RULES: pacing.Pacing, "model": pacing.ModelPacing}, FALL_BACK, optional=False),
    "planning": Role(dict(_PLANNERS), STOP, optional=False),
    "artifact": Role({RULES: artifact.Artifact, "model": artifact.ModelArtifact}, FALL_BACK),
    "oracle": Role({RULES: oracle.Oracle, "model": oracle.ModelOracle}, STOP, optional=False),
    "judge": Role({RULES: judge.Judge, "model": judge.ModelJudge}, FALL_BACK),
}
