"""Limits on calls, tokens and cost, for one episode or shared by many across processes."""

import secrets
import time
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from fabula.bus.errors import Blocked, BudgetExhausted
from fabula.bus.log.events import Outcome
from fabula.bus.log.summary import Usage
from fabula.bus.storage.appender import Appender
from fabula.bus.storage.connection import build_script_call

DAY = "day"
_COUNTER_TTL_S = 7 * 86_400
Count = Annotated[int, Meta(ge=1)]
Dollars = Annotated[float, Meta(gt=0)]


class Budget(Struct, frozen=True):
    """Limits for one episode over all its runs, or for all episodes with the same `shared` name. None is no limit.

    All clients of one Redis share the name `DAY`, whose counter resets at midnight UTC.
    """

    calls: Count | None = None
    tokens: Count | None = None
    cost_usd: Dollars | None = None
    shared: str = ""
    is_a_workers: bool = False  # it comes from a worker's settings

    @classmethod
    def create_shared(cls, calls: int | None) -> list[Budget]:
        return [] if calls is None else [cls(calls, shared=secrets.token_hex(8))]

    def build_error(self, limit_name: str) -> BudgetExhausted:
        if self.shared not in ("", DAY):
            return BudgetExhausted(f"the budget of {self.calls} calls is exhausted")
        setting = f"{'daily_' if self.shared else ''}{limit_name} = {getattr(self, limit_name)}"
        location = "in the workers' settings and restart them " if self.is_a_workers else ""
        return BudgetExhausted(f"the limit {setting} is exhausted; raise it {location}to continue")


def describe_missing_price(model: str) -> str:
    return (
        f"a limit on cost_usd is set, but the price of {model} is not known; give its "
        "input_usd_per_million and output_usd_per_million under [models.NAME] in fabula.toml"
    )


def get_counter_key(shared: str) -> str:
    return f"fabula:spent:{time.strftime('%Y-%m-%d', time.gmtime()) if shared == DAY else shared}"


class BudgetTracker:
    """Enforces one episode's budgets. A call is counted before it is sent, and its tokens and cost afterwards."""

    def __init__(self, appender: Appender, budgets: Sequence[Budget]) -> None:
        self._appender = appender
        self._has_cost_limit = any(budget.cost_usd for budget in budgets)
        self._price_error = ""
        self._unshared = [budget for budget in budgets if not budget.shared]
        # `DAY` comes last, so that it is not charged for a call that another budget refuses.
        names = sorted({budget.shared for budget in budgets if budget.shared}, key=lambda name: name == DAY)
        self._shared = {name: [budget for budget in budgets if budget.shared == name] for name in names}
        self.has_daily_limit = DAY in self._shared  # then `reserve_call` adds each call to the daily counter

    def check(self, usage: Usage, in_flight_count: int) -> None:
        """Raise BudgetExhausted if a limit is reached, or Blocked if a cost limit cannot be enforced."""
        if self._has_cost_limit and self._price_error:
            raise Blocked(self._price_error)
        totals = {
            "calls": usage.calls + in_flight_count,
            "tokens": usage.input_tokens + usage.output_tokens,
            "cost_usd": usage.cost_usd,
        }
        for budget in self._unshared:
            for name, total in totals.items():
                if (limit := getattr(budget, name)) is not None and total >= limit:
                    raise budget.build_error(name)

    async def reserve_call(self) -> None:
        """Count one call against each shared budget, or raise BudgetExhausted."""
        for shared, budgets in self._shared.items():
            limits = (limit for budget in budgets for limit in (budget.calls, budget.tokens, budget.cost_usd))
            arguments = ("" if limit is None else limit for limit in limits)
            command = build_script_call("reserve_budget", [get_counter_key(shared)], _COUNTER_TTL_S, *arguments)
            if exhausted := await self._appender.run(command):
                raise budgets[exhausted[0]].build_error(exhausted[1].decode())

    def record_outcome(self, outcome: Outcome, target: str) -> None:
        """Count a call to `target`. Daily spending is counted even without a limit, because `fabula fleet` shows it."""
        was_interrupted = outcome.is_estimate and outcome.status in ("error", "throttled", "timeout", "cancelled")
        if outcome.output_tokens and outcome.cost_usd is None and not was_interrupted:
            served_model = outcome.served_model and f" (the provider served {outcome.served_model})"
            self._price_error = describe_missing_price(target) + served_model
        for shared in {DAY, *self._shared}:
            self.add_spending(shared, outcome, was_reserved=shared in self._shared)

    def add_spending(self, shared: str, outcome: Outcome, *, was_reserved: bool) -> None:
        """Add `outcome` to the counter of `shared`. If `was_reserved`, `reserve_call` has counted one call already."""
        tokens = (outcome.input_tokens or 0) + (outcome.output_tokens or 0)
        if (calls := outcome.requests - was_reserved) or tokens or outcome.cost_usd:
            keys, cost = [get_counter_key(shared)], f"{outcome.cost_usd or 0:.10f}"
            command = build_script_call("record_usage", keys, _COUNTER_TTL_S, calls, tokens, cost)
            self._appender.send_nowait(command, starts_batch=False)  # it goes with the call's record
