"""The types and functions for writing a custom life policy."""

from fabula.agents.life.planning import Policy
from fabula.policies.life.appraisal import appraise
from fabula.policies.life.beliefs import believe
from fabula.policies.life.habits import Habits
from fabula.policies.life.view import Action, View, ask, propose
from fabula.scenarios.life.issue import Issue

__all__ = ["Action", "Habits", "Issue", "Policy", "View", "appraise", "ask", "believe", "propose"]
