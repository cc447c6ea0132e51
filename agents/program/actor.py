"""The actor that runs the user's program for a whole episode."""

import re
import signal
from collections.abc import Sequence
from contextlib import suppress

from fabula.agents.command import Command
from fabula.agents.program.bypasses import check_no_bypass
from fabula.agents.program.messages import PROGRAM_MESSAGES, ProgramExited, ProgramFinished, ProgramTask
from fabula.agents.program.outcomes import HTTP_STATUS, IS_ABANDONED, IS_BLOCKING
from fabula.agents.program.process import MAX_OUTPUT_BYTES, ProgramEnd
from fabula.agents.program.run import ProgramRun
from fabula.agents.program.run_state import EndOfLog, FindClient
from fabula.agents.program.tool_kinds import list_offered_tools
from fabula.agents.program.volatile import split_tokens
from fabula.agents.user_code import UserCode
from fabula.bus.errors import ActFailed, BadInput, Blocked, Mismatch
from fabula.bus.log.events import Message
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.context import Context
from fabula.bus.runtime.span import Span
from fabula.replay.text_diff import describe_difference

_DURATION = re.compile(r"\b\d+(?:\.\d+)? ?(?:[mµun]?s|secs?|seconds?)\b")
_NO_CALLS = (
    "the program made no model call through the recorder, so there is nothing to replay or fork; its client must {}"
)
_CLIENT_RULES = {
    True: "follow OPENAI_BASE_URL or ANTHROPIC_BASE_URL, and not a URL in its code or in a .env file",
    False: "send through httpx, as the OpenAI and Anthropic SDKs do; otherwise record it as a command",
}


class ProgramActor(Actor[None]):
    """After a replay, `notes` lists what was tolerated, and `replays` has each run of the program."""

    initial, spans_turns = None, True
    commit_delay_s = 0.01  # the messages around a call then share its writes
    acts_on = (ProgramTask,)
    sends = tuple(message_type for message_type in PROGRAM_MESSAGES if message_type is not ProgramTask)

    def __init__(self, code: UserCode, find_client: FindClient | None) -> None:
        self.notes: list[str] = []
        self.replays: list[ProgramRun] = []
        self._code, self._find_client = code, find_client

    def fallback(self, state: None, message: Message) -> None:
        """A program has no fallback."""

    async def act(self, state: None, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, ProgramTask)
        span = Span(context)
        try:
            check_no_bypass(span.history)
        except BadInput as error:
            raise Blocked(str(error)) from None
        given_text = f"{message.text} {message.description} {self._code if isinstance(self._code, Command) else ''}"
        constants = set(split_tokens(given_text)[1::2])
        with span.suspend_timeout():
            if context.tool_mode != "live":
                with suppress(EndOfLog):
                    await self._replay(span, message, constants)
                return []
            run = ProgramRun(self._code, span, constants, self._find_client, is_quiet=False)
            return await self._finish(run, await run.run(message))

    async def _finish(self, run: ProgramRun, end: ProgramEnd) -> list[Message]:
        """Return the last messages of a run that succeeded. Otherwise log its exit, and raise Halt."""
        span, redactor = run.state.span, run.state.redactor
        _check_all_calls_made(run, end)
        if not (end.exit_code and run.state.is_original):  # a resumed run may still report them
            await run.tools.log_unreported_calls()
        # The program may expect a rejection, such as of a parameter that it then omits.
        failures = [
            (turn, outcome)
            for turn, outcome in run.model_calls.failures.items()
            if IS_ABANDONED not in outcome.more and (end.exit_code or outcome.more.get(HTTP_STATUS) not in (400, 422))
        ]
        provider_error = f"call {failures[-1][0].opener.turn} failed: {failures[-1][1].detail}" if failures else ""
        exited = ProgramExited(end.exit_code, redactor.redact(end.output), provider_error)
        if end.is_truncated:
            span.context.warn(f"the output exceeds {MAX_OUTPUT_BYTES:,} bytes, so only part is logged, and none scored")
        for warning in run.state.targeting.list_warnings(run.state.last_turn):
            span.context.warn(warning)
        if not end.exit_code:
            if provider_error:
                span.context.warn(provider_error)
            if not run.model_calls.request_count and run.state.is_original:
                span.context.warn(_NO_CALLS.format(_CLIENT_RULES[isinstance(self._code, Command)]))
            return [exited, ProgramFinished()]
        span.send(exited, None)
        if failures and IS_BLOCKING in failures[-1][1].more:
            raise Blocked(provider_error)
        raise ActFailed("; ".join(filter(None, (redactor.redact(_describe_end(end)), provider_error))))

    async def _replay(self, span: Span, task: ProgramTask, constants: set[str]) -> None:
        """Raise Mismatch unless the program repeats the log.

        If ids or output differ, only a second run can tell what changes in every run from what has been edited.
        """
        is_quiet = span.context.tool_mode in ("control", "rebuild")
        first = ProgramRun(self._code, span, constants, None, is_quiet=is_quiet)
        self.replays.append(first)
        first_end = await first.run(task)
        _check_all_calls_made(first, first_end)
        if is_quiet:  # a fork may call any of them
            first.tools.check_kinds(list_offered_tools(span.history), is_recorded=False)
        has_same_output = _find_output_change(first, first_end) is None
        if has_same_output and not first.state.ids.current_ids:
            return
        second = ProgramRun(
            self._code, span, constants | set(first.state.ids.current_ids.values()), None, is_quiet=True
        )
        self.replays.append(second)
        second_end = await second.run(task)
        _check_all_calls_made(second, second_end)
        if mismatch := _find_output_change(second, second_end, first_end.output):
            raise mismatch
        id_count = len(second.state.ids.current_ids)
        self.notes += [f"{id_count} of the program's ids differ in every run, and were matched by position"] * bool(
            id_count
        )
        self.notes += ["some lines of the output differ in every run, and were not compared"] * (not has_same_output)


def _check_all_calls_made(run: ProgramRun, end: ProgramEnd) -> None:
    """A program that a fork replaces has no calls to repeat, so this holds for any run."""
    recording, reason = (
        run.state.recording,
        run.state.redactor.redact(_describe_end(end)) if end.exit_code else "the program ended",
    )
    if turn := recording.find_missing():
        raise Mismatch(f"{reason}, before call {turn.opener.turn} of the log", turn.attempts[-1].id)
    if run.state.is_replay and recording.exit:
        if unused := run.decorated_calls.find_unused_call():
            raise Mismatch(f"the program no longer makes this call of {unused.body.target}", unused.id)
        if end.exit_code != recording.exit.body.exit_code:
            raise Mismatch(f"{reason}, and the log has exit code {recording.exit.body.exit_code}", recording.exit.id)


def _find_output_change(run: ProgramRun, end: ProgramEnd, earlier_output: str | None = None) -> Mismatch | None:
    """Compare the output with the log's, except the lines that differ from `earlier_output`, that of another replay.

    The lines that a tool printed are not compared either, unless it has run again.
    """
    if not (exited := run.state.recording.exit):
        return None
    ids, windows, redactor = run.state.ids, run.state.recording.get_windows(exited), run.state.redactor

    skipped_lines = set(_DURATION.sub("0 s", "\n".join(run.decorated_calls.skipped_output)).splitlines())

    def split_lines(text: str) -> list[str]:
        return [line for line in _DURATION.sub("0 s", redactor.redact(text)).splitlines() if line not in skipped_lines]

    def is_equivalent(old: str, new: str) -> bool:
        ids.current_ids |= (added := ids.align(old, new, windows)) or {}
        return added is not None

    logged, current = split_lines(exited.body.output), split_lines(end.output)
    earlier = current if earlier_output is None else split_lines(earlier_output)
    if run.state.recording.is_concurrent and sorted(logged) == sorted(current):
        return None
    if len(logged) == len(current) == len(earlier):
        triples = zip(logged, current, earlier, strict=True)
        current = [old if is_equivalent(old, new) or new != other else new for old, new, other in triples]
    elif current != earlier:  # the lines cannot be paired, so look for each of those that both replays have
        stable_lines = set(current).intersection(earlier).difference(logged)
        changed = {new for new in stable_lines if not any(is_equivalent(old, new) for old in logged)}
        current = current if changed else logged
    if logged == current:
        return None
    summary, diff = describe_difference({"the output": "\n".join(logged)}, {"the output": "\n".join(current)})
    return Mismatch(summary, exited.id, diff)


def _describe_end(end: ProgramEnd) -> str:
    cause = f"exited with code {end.exit_code}"
    with suppress(ValueError):
        cause = f"was ended by {signal.Signals(-end.exit_code).name}"
    return f"the program {cause}{f' ({end.error[:500]})' if end.error else ''}"
