"""The Architect: compiles a goal into a life issue, and sends its visible and hidden parts as separate messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from fabula.agents.life import messages as m
from fabula.agents.life.domain_draft import Sketch, build_domain
from fabula.agents.life.state import LifeActor, LifeState
from fabula.agents.models.schema import Fields, build_literal_type, extend_struct
from fabula.bus.errors import Blocked
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.life import compiler
from fabula.policies.life.simulated_user import UserModel
from fabula.policies.life.view import View
from fabula.scenarios.errors import DocumentError
from fabula.scenarios.life.amounts import extract_variables
from fabula.scenarios.life.domain import Domain
from fabula.scenarios.life.issue import Issue
from fabula.scenarios.life.loading import DOMAINS, load_domain

_OTHER, _NONE = "other", "none"


class Architect(LifeActor):
    acts_on = (m.GoalGiven, m.IssueGiven)
    sends = (m.ViewAssigned, m.HiddenStateAssigned, m.IssueCompiled)

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, m.GoalGiven | m.IssueGiven)
        try:
            issue = message.issue if isinstance(message, m.IssueGiven) else await self._compile_issue(message, context)
        except DocumentError as error:
            raise Blocked(str(error)) from None
        if self.settings.only_compiles:
            return [m.IssueCompiled(issue)]
        user_model = message.client if isinstance(message, m.IssueGiven) else None
        user_model = user_model or UserModel(issue.hidden_user_state, luck=round(context.random().random(), 4))
        hidden_state = m.HiddenStateAssigned(user_model, issue.counterfactual_bundle)
        return [m.ViewAssigned(issue.issue_id, View.from_issue(issue)), hidden_state]

    def fallback(self, state: LifeState, message: Message) -> None:
        """Stop the episode, which cannot run without an issue."""

    async def select_domain(self, goal: str, context: Context) -> Domain:
        return compiler.infer_domain(goal)

    async def parse_goal(self, goal: str, domain: Domain, context: Context) -> compiler.ParsedGoal:
        return compiler.parse_goal(goal, domain)

    async def resolve_phrases(self, phrases: list[str], domain: Domain, context: Context) -> dict[str, str]:
        return {}

    async def _compile_issue(self, message: m.GoalGiven, context: Context) -> Issue:
        goal, seed = message.goal, context.seed
        domain = message.domain or await self.select_domain(goal, context)
        if draft := message.draft:
            phrases = compiler.list_unresolved_traits(draft.hidden_user_state, domain)
            phrase_traits = await self.resolve_phrases(phrases, domain, context) if phrases else {}
            return compiler.complete_issue(draft, domain, seed, phrase_traits)
        parsed = await self.parse_goal(goal, domain, context)
        return compiler.compile_goal(goal, domain, parsed, seed, add_hidden_traits=not self.settings.person_plays)


class Sorting(Struct, kw_only=True):
    domain: str = _OTHER


class Understanding(Struct, kw_only=True):
    traits: tuple[str, ...] = ()
    risk_tolerance: Literal["low", "medium", "high"]
    world: Any = None


class ModelArchitect(Architect):
    """Also generates a small domain for a goal that fits no built-in one."""

    calls_model, template, max_tokens = True, "life/architect", 3_000

    async def select_domain(self, goal: str, context: Context) -> Domain:
        answer_type = extend_struct(Sorting, domain=build_literal_type([*DOMAINS, _OTHER]))
        answer = await self.ask(context, "sort", answer_type, goal=goal, domains=list(map(load_domain, DOMAINS)))
        if answer.domain != _OTHER:
            return load_domain(answer.domain)
        return build_domain(await self.ask(context, "sketch", Sketch, goal=goal), goal)

    async def parse_goal(self, goal: str, domain: Domain, context: Context) -> compiler.ParsedGoal:
        fields = {
            name: build_literal_type([_NONE, *spec.values]) if spec.values else Annotated[float, Meta(ge=0, le=1e9)]
            for name, spec in domain.variables.items()
        }
        traits: Any = tuple[build_literal_type(domain.traits), ...]  # type: ignore[misc]
        answer_type = extend_struct(Understanding, traits=traits, world=extend_struct(Fields, **fields))
        answer = await self.ask(context, "understand", answer_type, goal=goal, domain=domain)
        variables = {name: value for name in fields if (value := getattr(answer.world, name)) and value != _NONE}
        # A number parsed from the goal is more reliable than the model's copy of it.
        return compiler.ParsedGoal(answer.traits, answer.risk_tolerance, variables | extract_variables(goal, domain))

    async def resolve_phrases(self, phrases: list[str], domain: Domain, context: Context) -> dict[str, str]:
        trait_type = build_literal_type([_NONE, *domain.traits])
        fields = {f"phrase_{number}": trait_type for number in range(1, len(phrases) + 1)}
        answer = await self.ask(context, "explain", extend_struct(Fields, **fields), phrases=phrases, domain=domain)
        return {phrase: getattr(answer, field) for phrase, field in zip(phrases, fields, strict=True)}
