"""Runs random storage operations from two homes on one Redis, with crashes, and compares the store with a model.

Each operation's input has a unique marker, by which its text can be found in any copy.
"""

import io
import json
import random
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fabula import BadInput, Persona, aio
from fabula.bus.storage.keys import get_tree_id
from fabula.engine.runtime import open_runtime
from support.crashes import crash_after
from support.storage import read_files, read_redis, use_home

HOMES = ("first", "second")
WEIGHTS = {
    "run": 2,
    "fork": 4,
    "fork_file": 1,
    "feedback": 6,
    "import": 3,
    "archive": 8,
    "delete": 3,
    "backup": 2,
    "restore": 3,
    "replace_server": 1,
    "check": 1,
}
CRASH_PROBABILITY = 0.4
MAX_EPISODES = 6
MARKER = re.compile(r"zqmarker\d+x")


@dataclass
class ModelEpisode:
    """`events` were acknowledged, as JSON. `origin` is the episode whose id its imported log had."""

    events: set = field(default_factory=set)
    origin: str = ""
    export: bytes = b""
    is_completed: bool = False
    homes: tuple = ()

    def get_sources(self):
        forked = (json.loads(line)["body"] for line in self.events if b'"type":"forked"' in line)
        return {self.origin, *(body["parent"] for body in forked)}


class Simulation:
    def __init__(self, seed, redis_client, weights=WEIGHTS):
        self.random, self.redis, self.weights = random.Random(seed), redis_client, weights
        self.is_isolated = bool(seed % 2)  # whether neither home can reach the other's files
        self.episodes, self.deleted, self.exports, self.backups = {}, set(), [], []
        self.trace, self.step_counts, self.crash_count = [], {}, 0
        self.unfinished_deletion, self.unpurged_trees = None, set()
        self.reported_copies = ""  # the copies that `delete` reported as unreachable

    async def run(self, operation_count):
        for index in range(operation_count):
            self.marker, self.home = f"zqmarker{index}x", self.random.choice(HOMES)
            self.may_create, self.origin, self.maybe_deleted, self.expected_marker = False, "", set(), None
            name = self.choose_operation()
            will_crash = self.random.random() < CRASH_PROBABILITY
            step_limit = self.random.randrange(self.step_counts.get(name) or 20) if will_crash else None
            self.trace.append(f"{index}: {name} in {self.home}, step limit {step_limit}")
            try:
                await self.apply_operation(name, step_limit)
                await self.assert_invariants()
            except Exception as error:
                error.add_note("\n".join(self.trace))
                raise
        await self.assert_check_completes_deletions()

    def choose_operation(self):
        has_capacity, has_completed = len(self.episodes) < MAX_EPISODES, bool(self.list_completed())
        is_possible = {
            "run": has_capacity,
            "fork": has_capacity and has_completed,
            "fork_file": has_capacity and self.exports,
            "feedback": has_completed,
            "import": self.exports,
            "delete": self.episodes or self.unfinished_deletion,
            "restore": self.backups,
        }
        names = [name for name in self.weights if is_possible.get(name, True)] if has_completed else ["run"]
        return self.random.choices(names, [self.weights[name] for name in names])[0]

    def list_completed(self):
        return [episode for episode, model in self.episodes.items() if model.is_completed]

    def enter_home(self, home):
        return use_home(home, HOMES[1 - HOMES.index(home)] if self.is_isolated else None)

    async def apply_operation(self, name, step_limit):
        if name == "replace_server":
            await self.back_up_and_erase()
        with self.enter_home(self.home), crash_after(step_limit, self.redis) as point:
            await getattr(self, f"do_{name}")()
        if point.has_crashed:
            self.crash_count += 1
            self.trace.append("   crashed")
            if name == "replace_server":
                with self.enter_home(self.home):
                    await self.do_replace_server()
        else:
            self.step_counts[name] = max(point.step_count, self.step_counts.get(name, 0) * 3 // 4)

    def record_event(self, episode, event):
        self.episodes.setdefault(episode, ModelEpisode()).events.add(msgspec.json.encode(event))

    async def call_if_reachable(self, episode, call):
        """Return the result of `call`, which may raise `BadInput` only in a home that cannot read `episode`."""
        self.trace.append(f"   on {episode}")
        try:
            return await call
        except BadInput:
            if episode not in self.episodes or self.home in self.episodes[episode].homes:
                raise

    async def do_run(self):
        self.may_create = True
        await aio.run(Persona(emotional_need=self.marker), turns=1, on_event=self.record_event)

    async def do_fork(self):
        self.may_create, parent = True, self.random.choice(self.list_completed())
        await self.call_if_reachable(parent, aio.fork(parent, at=1, say=self.marker, on_event=self.record_event))

    async def do_fork_file(self):
        path = self.choose_export()
        await self.call_if_reachable(self.origin, aio.fork(path, at=1, say=self.marker, on_event=self.record_event))

    async def do_feedback(self):
        episode = self.random.choice(self.list_completed())
        if await self.call_if_reachable(episode, aio.feedback(episode, self.marker)):
            self.expected_marker = episode

    def choose_export(self):
        self.may_create, (self.origin, path) = True, self.random.choice(self.exports)
        return path

    async def do_import(self):
        path = self.choose_export()
        for result in await self.call_if_reachable(self.origin, aio.import_log(path)) or ():
            self.episodes.setdefault(result.episode, ModelEpisode()).events |= parse_events(path.read_bytes())

    async def do_archive(self):
        await aio.archive()

    async def do_delete(self):
        episode = self.unfinished_deletion or self.random.choice(list(self.episodes))
        self.maybe_deleted = self.find_dependents(episode)
        try:
            result = await self.call_if_reachable(episode, aio.delete(episode, with_forks=True))
        except BadInput:
            assert episode in self.deleted  # another command has finished the deletion
        else:
            if result:
                assert {result.episode, *result.forks} == self.maybe_deleted | {episode}
                self.reported_copies += result.may_remain
                self.mark_deleted(self.maybe_deleted)
        self.maybe_deleted, self.unfinished_deletion = set(), None

    async def do_backup(self):
        result = await aio.backup(path := f"{self.marker}.zip")
        assert result.missing.keys() == {
            episode for episode, model in self.episodes.items() if self.home not in model.homes
        }
        self.backups.append(path)

    async def do_restore(self):
        await aio.restore(self.random.choice(self.backups))

    async def back_up_and_erase(self):
        for home in HOMES:
            with self.enter_home(home):
                Path(f"{home}.zip").unlink(missing_ok=True)  # a tree may have moved to the other home since
                await aio.backup(f"{home}.zip")
        self.redis.flushall()
        for home in HOMES:
            shutil.rmtree(home, ignore_errors=True)
        self.unfinished_deletion, self.reported_copies = None, ""

    async def do_replace_server(self):
        for home in HOMES:
            await aio.restore(f"{home}.zip")

    async def do_check(self):
        assert {problem.kind for problem in (await aio.check()).problems if not problem.repaired} <= {"deletion"}

    def find_dependents(self, episode):
        dependents = {episode} & self.episodes.keys()
        while dependents and (
            new_dependents := {
                candidate
                for candidate, model in self.episodes.items()
                if candidate not in dependents and (candidate.endswith(episode) or model.get_sources() & dependents)
            }
        ):
            dependents |= new_dependents
        return dependents

    def mark_deleted(self, episodes):
        self.deleted |= episodes
        self.episodes = {episode: model for episode, model in self.episodes.items() if episode not in episodes}

    async def read_snapshots(self):
        """Return, for each home, the export and the status of each episode that it can read."""
        snapshots = {}
        for home in HOMES:
            with self.enter_home(home):
                async with open_runtime():
                    statuses = {summary.episode: summary.status for summary in await aio.ls()}
                    exports = {
                        episode: await read_export(episode) for episode in {*statuses, *self.episodes, *self.deleted}
                    }
            snapshots[home] = {
                episode: (export, statuses.get(episode)) for episode, export in exports.items() if export
            }
            assert snapshots[home].keys() == statuses.keys(), f"{home} lists other episodes than it can read"
        return snapshots

    async def assert_invariants(self):
        snapshots = await self.read_snapshots()
        readable = sorted({episode for snapshot in snapshots.values() for episode in snapshot})
        if self.maybe_deleted and not self.maybe_deleted.intersection(readable):  # a crashed deletion is atomic
            self.unfinished_deletion = next(episode for episode in self.episodes if episode in self.maybe_deleted)
            self.mark_deleted(self.maybe_deleted)
        for episode in readable:
            if episode not in self.episodes:
                assert self.may_create, f"the deleted episode {episode} is readable"
                self.episodes[episode] = ModelEpisode()
        for episode, model in self.episodes.items():
            model.homes = tuple(home for home in HOMES if episode in snapshots[home])
            assert model.homes, f"no home can read {episode}"
            for home in model.homes:
                export, status = snapshots[home][episode]
                assert model.events <= parse_events(export), f"{home} lacks acknowledged events of {episode}"
            assert self.expected_marker != episode or self.marker.encode() in export
            is_copy = self.origin not in ("", episode) and not model.export and self.marker.encode() not in export
            if is_copy and parse_events(export) in [parse_events(path.read_bytes()) for _, path in self.exports]:
                model.origin = self.origin
            if export != model.export and status == "completed":
                self.exports.append((episode, path := Path(f"export{len(self.exports)}.jsonl")))
                path.write_bytes(export)
            model.events, model.export, model.is_completed = parse_events(export), export, status == "completed"
        self.deleted -= self.episodes.keys()
        if self.unfinished_deletion in self.episodes:  # imported again, so only the final `check` must finish it
            self.unpurged_trees.add(get_tree_id(self.unfinished_deletion))
            self.unfinished_deletion = None
        self.assert_no_deleted_text(self.may_have_deleted_text)

    def may_have_deleted_text(self, path):
        is_reported = str(path.parent.absolute()) in self.reported_copies
        return self.unfinished_deletion or is_reported or any(tree in path.name for tree in self.unpurged_trees)

    def assert_no_deleted_text(self, is_exempt):
        stored = {marker for model in self.episodes.values() for marker in MARKER.findall(model.export.decode())}
        assert set(MARKER.findall(read_redis(self.redis))) <= stored, "Redis has deleted text"
        for home in HOMES:
            for path, content in read_files(home).items():
                if set(MARKER.findall(content.decode(errors="replace"))) - stored:
                    assert is_exempt(path), f"{path} has deleted text"

    async def assert_check_completes_deletions(self):
        if "check" not in self.weights:
            return
        for index, home in enumerate(HOMES * 2):
            with self.enter_home(home):
                result = await aio.check()
            assert index < len(HOMES) or result.problems == []
        self.may_create, self.maybe_deleted = False, set()
        await self.assert_invariants()
        self.assert_no_deleted_text(lambda path: False)


async def read_export(episode):
    try:
        await aio.export_log(episode, output := io.BytesIO())
    except BadInput:
        return None
    return output.getvalue()


def parse_events(export):
    return {line for line in export.splitlines() if line.startswith(b'{"id":')}
