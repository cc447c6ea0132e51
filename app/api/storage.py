"""Lists, archives, deletes and checks stored episodes. It imports no actor, so that `fabula ls` starts quickly."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress

from msgspec import Struct

from fabula.agents.validation import check_counts
from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput, StoreUnavailable
from fabula.bus.storage import deletion
from fabula.bus.storage.archive.archiver import ArchiveResult, archive_finished_trees
from fabula.bus.storage.archive.catalog import read_catalogs, read_locations, unregister_directory
from fabula.bus.storage.archive.purge import purge_deleted, read_deletions
from fabula.bus.storage.copies import find_copies
from fabula.bus.storage.episode_names import EpisodeName
from fabula.bus.storage.integrity.checker import IntegrityChecker
from fabula.bus.storage.integrity.report import IntegrityReport
from fabula.bus.storage.key_scan import list_trees
from fabula.bus.storage.keys import PENDING_DELETIONS, get_tree_id
from fabula.bus.storage.tagging import change_tags
from fabula.engine.dates import TimeValue
from fabula.engine.episode_filter import Filter, Names, find_summaries
from fabula.engine.result_list import ResultList
from fabula.engine.results import Result, build_result
from fabula.engine.runtime import Runtime, open_for_reading, open_runtime
from fabula.engine.tags import TagValue, TagValues, build_tag_change
lazy from fabula.agents.registry import get_codec
lazy from fabula.bus.fleet.channel import drain_inboxes
lazy from fabula.lab.studies.storage import erase_ratings

_EXTERNAL_REDIS_COPIES = (
    "in that Redis's append-only file and snapshots until they are next rewritten (BGREWRITEAOF, BGSAVE), "
    "in its slow log, for up to an hour in the inbox of a worker that has died, in an archive directory that an "
    "earlier release wrote until `fabula check` runs there, and in any backups"
)


class ForkTreeNode(ShortRepr, Struct, frozen=True):
    """An episode in a fork tree. `samples` counts its unlisted forks, which were made to estimate effects."""

    result: Result
    depth: int
    samples: int

    @property
    def episode(self) -> str:
        return self.result.episode


async def ls(
    limit: int | None = None,
    *,
    where: str | Filter | None = None,
    tags: Mapping[str, TagValue | None] | None = None,
    status: Names | None = None,
    model: Names | None = None,
    kind: Names | None = None,
    score: str | float | None = None,
    since: TimeValue | None = None,
    until: TimeValue | None = None,
    experiment: Names | None = None,
) -> ResultList:
    """Return the newest `limit` stored episodes that match every condition, or all of them, newest first.

    See `Filter` for the conditions. Samples are omitted unless a condition names an experiment. Raise BadInput if a
    condition is invalid, or `limit` is below 1.
    """
    check_counts(10**9, limit=limit)
    episode_filter = Filter(
        where,
        tags=tags,
        status=status,
        model=model,
        kind=kind,
        score=score,
        since=since,
        until=until,
        experiment=experiment,
    )
    async with open_for_reading() as runtime:
        summaries = await find_summaries(runtime.store, episode_filter, limit)
    return ResultList(build_result(episode, summary) for episode, summary in summaries.items())


async def tag(episode: EpisodeName, tags: TagValues | None = None, *, remove: Names = ()) -> Result:
    """Set `tags` on `episode`, remove those whose keys are in `remove`, and return its result.

    The change is appended to the log, even if the episode is running or archived. Raise BadInput if the episode does
    not exist, or a tag is invalid.
    """
    change = build_tag_change(tags, remove)
    async with open_runtime() as runtime:
        episode_id = await runtime.store.resolve(episode)
        await change_tags(runtime.store, episode_id, change)
        return build_result(*await runtime.store.find(episode_id))


async def describe_other_archives() -> str:
    """Return a description of the archive directories whose episodes `ls` omits, or '' if none is known."""
    async with open_for_reading() as runtime:
        connection, hint = runtime.store.connection, runtime.archive.hint
        with suppress(StoreUnavailable):  # the Redis user may lack SCAN
            if locations := await read_locations(connection):
                catalogs = await read_catalogs(connection, await list_trees(runtime.store))
                directory_ids = {catalog.directory for catalog in catalogs.values() if catalog.archived}
                used = [location for key, location in locations.items() if key in directory_ids]
                paths = sorted(f"{location.path} on {location.host}" for location in used)
                hint = f"some are archived in {' and '.join(paths)}" if paths else ""
    return hint


async def find_episode(episode: str) -> Result:
    """Return the result of `episode`, an id, a unique prefix or "last". Raise BadInput if none matches."""
    async with open_for_reading() as runtime:
        return build_result(*await runtime.store.find(episode))


async def forks(episode: EpisodeName) -> list[ForkTreeNode]:
    """Return the fork tree that contains `episode`, depth first, with each parent's forks oldest first.

    Raise BadInput if the episode does not exist.
    """
    async with open_for_reading() as runtime:
        members = await runtime.store.read_members(await runtime.store.resolve(episode))
        summaries = await runtime.store.read_summaries(list(members))
    children: dict[str | None, list[str]] = defaultdict(list)
    for member, summary in sorted(summaries.items(), key=lambda item: item[1].created):
        children[summary.parent if summary.parent in summaries and summary.parent != member else None].append(member)
    tree, stack = [], [(member, 0) for member in reversed(children[None])]
    while stack:
        member, depth = stack.pop()
        visible = [child for child in children[member] if not summaries[child].is_sample or children[child]]
        tree.append(ForkTreeNode(build_result(member, summaries[member]), depth, len(children[member]) - len(visible)))
        stack += [(child, depth + 1) for child in reversed(visible)]
    return tree


async def archive(episode: EpisodeName | None = None, *, older_than_s: float = 0) -> ArchiveResult:
    """Move `episode`, or all finished episodes, from Redis to compressed files, and return a summary.

    An episode moves with its whole fork tree, once no member has been written to for `older_than_s` seconds. Archived
    episodes can still be read and forked. Raise BadInput if `episode` does not exist or `older_than_s` is negative.
    """
    if not older_than_s >= 0:
        raise BadInput(f"`older_than_s=` is {older_than_s}; give 0 or more")
    async with open_runtime() as runtime:
        episode_id = await runtime.store.resolve(episode) if episode else None
        result = await archive_finished_trees(runtime.store, runtime.archive, older_than_s, episode_id)
        await finish_pending_deletions(runtime)
        if runtime.embedded_server and result.episodes:
            await runtime.embedded_server.rewrite_files(runtime.store.connection)
    return result


class DeletionResult(ShortRepr, Struct, frozen=True):
    """`may_remain` describes where copies of the text can still exist, or is None if all were removed.

    `unreached` lists the archive files among those; no command reads the episode from them. `copies` lists the episodes
    of other trees that were imported from the same log.
    """

    episode: str
    forks: list[str]
    may_remain: str | None
    unreached: list[str] = []
    copies: list[str] = []


async def delete(episode: EpisodeName, *, with_forks: bool = False) -> DeletionResult:
    """Delete `episode` and its study ratings, and return what was deleted and where copies may remain.

    `with_forks` also deletes its forks. If the call is interrupted, the next `delete`, `archive` or `check` finishes
    it. Raise BadInput if the episode or another in its tree is running, or it has forks and `with_forks` is False.
    """
    if not isinstance(with_forks, bool):
        raise BadInput(f"`with_forks=` is {with_forks!r}; give True or False")
    async with open_runtime() as runtime:
        episode_id = await deletion.resolve_target(runtime.store, episode)
        copies_by_episode = await find_copies(runtime.store, get_tree_id(episode_id))
        async with _rewrite_files_on_exit(runtime):
            deleted = await deletion.commit_deletion(runtime.store, episode_id, with_forks=with_forks)
            cleanup = await _clean_up_deletions(runtime)
        await deletion.mark_finished(runtime.store, cleanup)
    unreached = cleanup.copies.get(get_tree_id(episode_id), [])
    locations = [f"in {copy} until `fabula check` succeeds there" for copy in unreached]
    if copies := sorted({copy for member in deleted for copy in copies_by_episode.get(member, ())}):
        locations.insert(0, f"in the stored copies {', '.join(copies)} until you delete each with `with_forks=True`")
    if not runtime.embedded_server:
        locations.append(_EXTERNAL_REDIS_COPIES)
    elif damaged_files := runtime.embedded_server.list_damaged_files():
        locations.append(f"in {', '.join(map(str, damaged_files))}, kept after a repair; remove those files")
    return DeletionResult(episode_id, deleted[1:], ", ".join(locations) or None, unreached, copies)


async def find_deletion_target(episode: str) -> tuple[str, str | None]:
    """Return the id that `delete(episode)` would delete, and its title, or None if that is unreadable."""
    async with open_runtime() as runtime:
        episode_id = await deletion.resolve_target(runtime.store, episode)
        summary = (await runtime.store.read_summaries([episode_id])).get(episode_id)
    return episode_id, build_result(episode_id, summary).title if summary else None


async def finish_pending_deletions(runtime: Runtime) -> dict[str, list[str]]:
    """Finish interrupted deletions, and return by tree the archive files that may still hold deleted text."""
    if not await read_deletions(runtime.store.connection, PENDING_DELETIONS):
        return await purge_deleted(runtime.store.connection, runtime.archive)
    async with _rewrite_files_on_exit(runtime):
        cleanup = await _clean_up_deletions(runtime)
    await deletion.mark_finished(runtime.store, cleanup)
    return cleanup.copies


def _rewrite_files_on_exit(runtime: Runtime) -> AbstractAsyncContextManager[None]:
    """Return a context manager that rewrites the embedded server's files on exit, if there is such a server."""
    server = runtime.embedded_server
    return server.rewrite_files_afterwards(runtime.store.connection) if server else nullcontext()


async def _clean_up_deletions(runtime: Runtime) -> deletion.Cleanup:
    """Remove the remaining data and study ratings of deleted episodes, and return what was cleaned up."""
    cleanup = await deletion.clean_up_deletions(runtime.store)
    await erase_ratings(runtime.store, cleanup.episodes)
    if runtime.embedded_server:
        await drain_inboxes(runtime.store)
    return cleanup


async def check(*, repair: bool = True, forget: str | None = None) -> IntegrityReport:
    """Verify all logs, prompt texts and indexes and this machine's archive, and return the problems found.

    With `repair`, fix those that can be fixed. The report is `ok` if none remains. Episodes may keep running. `forget`
    is the id of a destroyed archive directory, to be unregistered because it no longer holds deleted text.
    """
    async with open_runtime() as runtime:
        if forget:
            await unregister_directory(runtime.store.connection, forget)
        checker = IntegrityChecker(runtime.store, runtime.archive, get_codec, repair=repair)
        report = checker.report
        unfinished = await read_deletions(runtime.store.connection, PENDING_DELETIONS)
        for episode in sorted(unfinished.values()):
            report.add("deletion", episode, "its deletion has not finished", repaired=repair)
        if repair:
            for tree, copies in (await finish_pending_deletions(runtime)).items():
                fix = "run `fabula check` there, or if that directory was destroyed, give its id to `forget=`"
                report.add("deletion", tree, f"deleted text may remain in {' and '.join(copies)}; {fix}")
        await checker.check_all()
        repaired_kinds = {problem.kind for problem in report.problems if problem.repaired}
        if runtime.embedded_server and repaired_kinds & {"unused_text", "torn_commit"}:
            await runtime.embedded_server.rewrite_files(runtime.store.connection)
    return report
