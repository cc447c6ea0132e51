"""Sends one logged model call again, with a changed prompt or model."""

import asyncio
import random
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.models.chat import ChatRequest
from fabula.agents.models.choice import OFFLINE, PROVIDERS, ModelChoice
from fabula.agents.models.pool import ModelClient
from fabula.agents.program.reask import PromptChanges, has_whole_request, rebuild_request
from fabula.agents.program.requests import API, SINCE
from fabula.agents.tools.records import ToolRequest, list_tool_requests
from fabula.agents.validation import check_counts, validate_text
from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Call, CallStatus, Event, Outcome, Supervision
from fabula.bus.log.summary import Usage
from fabula.bus.runtime.budget import BudgetTracker
from fabula.bus.runtime.context import MAX_WAIT_S, THROTTLED_RESENDS
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.config import Config, ConfigSource, load_config
from fabula.engine.host import Host
from fabula.engine.logs import LogSource, load_log
from fabula.engine.runtime import open_runtime

MAX_SAMPLES, MAX_TEXT_CHARACTERS = 100, 200_000


class ReaskAnswer(Struct, frozen=True):
    """`detail` is the error, if `status` is not "ok". No tool in `tool_requests` is run."""

    status: CallStatus
    text: str
    tool_requests: list[ToolRequest]
    detail: str


class ReaskResult(ShortRepr, Struct, frozen=True):
    """The `original` answer to the call whose id is `call`, and the new `answers` of `model`."""

    episode: str
    call: str
    model: str
    original: ReaskAnswer
    answers: list[ReaskAnswer]
    model_calls: int
    usage: Usage
    warnings: list[str]


async def reask(
    episode: LogSource,
    call: str | None = None,
    *,
    prompt: str | None = None,
    find: str = "",
    say: str | None = None,
    model: str | None = None,
    samples: int = 1,
    config: ConfigSource = None,
) -> ReaskResult:
    """Send one model call of an imported or recorded `episode` again, `samples` times. The episode does not change.

    `call` is an id that `show` lists, by default that of the last model call. `prompt` replaces the text `find` in the
    request, or else is appended to its system prompt. `say` replaces its last user message. `model` is by default the
    logged one. Raise BadInput if the log does not have the call's whole request, or the model is unknown.
    """
    check_counts(MAX_SAMPLES, samples=samples)
    if find and prompt is None:
        raise BadInput("`find=` needs `prompt=`, the text that replaces it")
    for name, text in (("prompt", prompt), ("say", say)):
        validate_text(text or "", f"`{name}=`", MAX_TEXT_CHARACTERS, min_length=0)
    settings, (log, _) = load_config(config), await load_log(episode)
    event = _find_call(log, call)
    choice = _resolve_model(settings, model, event.body.target)
    endpoint = settings.get_logged_endpoint(choice)
    is_recorded_response = event.body.options[API] == "responses" and SINCE in event.body.options
    if is_recorded_response and endpoint.model == event.body.target and not endpoint.api:
        endpoint = replace(endpoint, api="responses")
    request, warnings = rebuild_request(event.body, log.paragraphs, PromptChanges(prompt, find, say), endpoint)
    async with open_runtime() as runtime:
        client = runtime.models.get_client(endpoint, settings.limits.concurrency or Host.default_concurrency)
        await client.open()
        sender = _Sender(client, BudgetTracker(runtime.store.appender, settings.limits.budgets))
        # `seed` applies only to a local model, whose samples would otherwise be identical.
        jobs = (sender.send_request(replace(request, seed=request.seed + index)) for index in range(samples))
        results = await asyncio.gather(*jobs, return_exceptions=True)
    answers = [_build_answer(result) for result in results if isinstance(result, Outcome)]
    if errors := [result for result in results if isinstance(result, BaseException)]:
        if not answers:
            raise errors[0]
        warnings.append(f"{len(errors)} of the {samples} samples have no answer: {errors[0]}.")
    original = _build_answer(event.body.outcome)
    return ReaskResult(log.episode, event.id, choice.id, original, answers, sender.usage.calls, sender.usage, warnings)


def _find_call(log: ExportedLog, call_id: str | None) -> Event[Call]:
    events = [event for event in log.history.events if isinstance(event.body, Call) and has_whole_request(event.body)]
    if not events:
        raise BadInput(f"episode {log.episode} has no whole model request; give an imported trace or a program")
    if call_id is None:
        return events[-1]
    if event := next((event for event in events if event.id == call_id.strip().lower()), None):
        return event
    raise BadInput(f"{call_id!r} is not a model call of episode {log.episode}; give an id such as {events[-1].id}")


def _resolve_model(config: Config, model: str | None, logged_model: str) -> ModelChoice:
    """A file may name any model, so only a hosted one is used without `model`: a local one would be downloaded."""
    provider, _, name = logged_model.partition("/")
    if not model and not (name and provider in PROVIDERS and provider != "local"):
        raise BadInput(f"the call's model is logged as {logged_model[:80]!r}; give `model=PROVIDER/NAME`")
    alias, endpoint = config.resolve_endpoint(model or logged_model, "`model=`")
    if endpoint.model == OFFLINE:
        raise BadInput("`model=`: the offline stand-in cannot answer this request; give PROVIDER/NAME")
    return ModelChoice(endpoint.model, alias)


def _build_answer(outcome: Outcome) -> ReaskAnswer:
    return ReaskAnswer(outcome.status, outcome.text, list_tool_requests(outcome.more), outcome.detail)


class _Sender:
    """Sends requests under the configured budgets, rate limits and timeout. `usage` is their total."""

    def __init__(self, client: ModelClient, budget: BudgetTracker) -> None:
        self.usage = Usage()
        self._client, self._budget, self._in_flight_count = client, budget, 0

    async def send_request(self, request: ChatRequest) -> Outcome:
        for resend_count in count():
            outcome = await self._send_once(request)
            if not outcome.is_resent or resend_count == THROTTLED_RESENDS:
                break
            if outcome.status == "throttled":
                backoff_s = Supervision().backoff_s * 2**resend_count * random.uniform(1, 2)
                await asyncio.sleep(min(outcome.retry_after_s or backoff_s, MAX_WAIT_S))
        return outcome

    async def _send_once(self, request: ChatRequest) -> Outcome:
        endpoint = self._client.endpoint
        timeout_s = endpoint.default_timeout_s or Supervision().timeout_s
        async with self._client.acquire_slot(is_live=True):
            self._budget.check(self.usage, self._in_flight_count)
            self._in_flight_count += 1
            try:
                await self._budget.reserve_call()
                task = asyncio.ensure_future(self._client.complete(request, None))
                outcome = await asyncio.wait_for(task, timeout_s)
            except TimeoutError:
                estimate = self._client.estimate_usage(request)
                outcome = replace(estimate, status="timeout", detail=f"no answer within {timeout_s:g} s")
            finally:
                self._in_flight_count -= 1
        self.usage.add_outcome(outcome)
        self._budget.record_outcome(outcome, endpoint.model)
        return outcome
