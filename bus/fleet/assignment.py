"""One worker's ownership of one episode: from its claim until it ends, halts, awaits input or is handed over."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from fabula.bus.concurrency import wait_for_event
from fabula.bus.errors import BadInput, Halt, HandedOver, SetAside, StoreUnavailable
from fabula.bus.fleet.host import Host
from fabula.bus.fleet.jobs import InputCommand, Job
from fabula.bus.fleet.keys import SET_ASIDE
from fabula.bus.fleet.quarantine import MAX_CRASHES, TOLERATED_CRASHES, Quarantine, build_set_aside_error
from fabula.bus.fleet.remote_dispatch import Dispatcher, RolePlacement
from fabula.bus.log.events import Call, Event, Status
from fabula.bus.runtime.episode import Episode
from fabula.bus.runtime.lifecycle import log_status, open_claimed_episode
from fabula.bus.runtime.supervisor import describe_exception
from fabula.bus.storage import lease
from fabula.bus.storage.head import Head, build_head_read, parse_head
from fabula.bus.storage.store import Store

type Observer = Callable[[str, Event[Any]], None]


class EpisodeAssignment:
    """Without a `dispatcher`, every role runs in this process."""

    def __init__(
        self,
        store: Store,
        episode: str,
        host: Host,
        quarantine: Quarantine,
        dispatcher: Dispatcher | None = None,
        observer: Observer | None = None,
    ) -> None:
        self.id, self.crash_count = episode, 0
        self.episode: Episode | None = None
        self._store, self._host, self._quarantine = store, host, quarantine
        self._dispatcher, self._observer = dispatcher, observer
        self._token = lease.generate_token()
        self._leave_quarantine: Callable[[], None] = lambda: None
        self._is_suspect = False
        self._notified = asyncio.Event()

    def notify(self) -> None:
        """Signal that the request in the episode's head has changed."""
        self._notified.set()

    async def run(self) -> bool:
        """Claim and run the episode. Return True if the job is unfinished and must be queued again."""
        self._store.appender.register_lease(self.id, self._token)
        try:
            head = await self._claim()
            return bool(head and head.job and await self._run_job(head))
        except StoreUnavailable:
            return True
        finally:
            self._leave_quarantine()
            if not self.episode:
                await self._store.appender.release(self.id, self._token)

    async def _claim(self) -> Head | None:
        """The common case takes one round trip, because a person may be waiting."""
        command = lease.build_claim(self._store, self.id, self._token, TOLERATED_CRASHES)
        head = parse_head(await self._store.appender.run(command, build_head_read(self.id)))
        if not (head and head.holder == self._token):
            head = await self._store.read_head(self.id) if await self._wait_for_lease() else None
        if head:
            self.crash_count, self._is_suspect = head.crash_count, head.crash_count > 0
        return head

    async def _wait_for_lease(self) -> bool:
        max_crashes = TOLERATED_CRASHES
        while claim := await lease.try_claim(self._store, self.id, self._token, max_crashes):
            if claim.holder == self._token:
                return True
            self._leave_quarantine()
            if claim.holder:
                max_crashes = TOLERATED_CRASHES
                await asyncio.sleep(self._store.lease_s / 50)
            else:
                self._leave_quarantine, max_crashes = await self._quarantine.admit(claim.crash_count), claim.crash_count
        return False

    async def _run_job(self, head: Head) -> bool:
        store, host = self._store, self._host
        job = msgspec.json.decode(head.job, type=Job)
        placement = RolePlacement(self._dispatcher, host, job.needs)
        try:
            if self.crash_count >= MAX_CRASHES:
                raise build_set_aside_error("this episode")
            codec, budgets = host.get_codec(head.summary.cast), (*job.budgets, *host.budgets)
            self.episode = episode = await open_claimed_episode(
                store, self.id, self._token, codec, placement.make_cast, budgets, head.has_interventions, placement
            )
        except StoreUnavailable:
            raise
        except Exception as error:
            await self._register_if_set_aside(error)
            await log_status(store, self.id, self._token, _build_error_status(error), head.request_id)
            return False
        del episode.history  # only clients need it, and it is most of an episode's memory
        episode.is_live, episode.on_event = job.is_live, self._on_event
        if self.crash_count and not episode.completed:
            episode.set_status(Status("running", "taken over from a worker that died, whose calls in flight are lost"))
        try:
            async with episode:
                await self._serve_requests(episode, head)
        finally:
            placement.close()
            episode.on_event = None
        return bool(episode.journal.failure) or not episode.journal.finished_request_id

    async def _serve_requests(self, episode: Episode, head: Head | None) -> None:
        request_id, task = "", None
        try:
            while head and head.job:
                if head.request_id != request_id:
                    if task:
                        task.cancel()
                    request_id, task = head.request_id, asyncio.create_task(self._serve_request(episode, head))
                    task.add_done_callback(lambda _: self.notify())
                await wait_for_event(self._notified, self._store.lease_s / 5)
                if task and task.done():
                    task.result()
                    break
                head = await self._store.read_head(self.id)
        finally:
            if task:
                task.cancel()
        await self._register_if_set_aside(episode.halt)
        if episode.completed or not isinstance(episode.halt, HandedOver):
            episode.journal.finished_request_id, episode.journal.awaits_input = request_id, not episode.halt

    async def _serve_request(self, episode: Episode, head: Head) -> None:
        episode.proceed()
        command = msgspec.json.decode(head.pending_input, type=InputCommand) if head.pending_input else None
        # An input that is not applied is dropped with the job, which its sender detects.
        with suppress(Halt, BadInput):
            if command and command.turn == episode.turn:
                if command.method == "cancel_open_work":
                    await episode.cancel_open_work()
                    episode.journal.add_operation("obeyed", head.request_id)
                else:
                    log_input = episode.send if command.method == "send" else episode.answer
                    await log_input(episode.cast.codec.build_message(command.message), command.role, head.request_id)
        await episode.wait_until_idle()

    async def _register_if_set_aside(self, cause: Exception | None) -> None:
        if isinstance(cause, SetAside):
            await self._store.appender.run(("SADD", SET_ASIDE, self.id))

    def _on_event(self, event: Event[Any]) -> None:
        if self._is_suspect and self.episode and _is_progress(event):
            self._is_suspect = False
            self.episode.journal.add_operation("progress")
            self._leave_quarantine()
        if self._observer:
            self._observer(self.id, event)


def _is_progress(event: Event[Any]) -> bool:
    return event.is_message or (isinstance(event.body, Call) and event.body.outcome.is_answer)


def _build_error_status(error: Exception) -> Status:
    if isinstance(error, BadInput):
        return Status("suspended", str(error), blocked=True)
    return Status(error.status, str(error)) if isinstance(error, Halt) else Status("failed", describe_exception(error))
