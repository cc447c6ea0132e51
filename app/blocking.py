"""The blocking public API: a wrapper for each function of `fabula.aio`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import wraps

import fabula.aio as aio
from fabula.agents.messages import ArtifactMade, Reply
from fabula.agents.team.person import TeamReply
from fabula.bus.log.events import Message
from fabula.engine.background import blocking, blocking_context_manager, blocking_iterator
from fabula.engine.results import Result
from fabula.engine.team_session import TeamSession


class PlayerSession[R: Message]:
    """The blocking form of `fabula.aio.PlayerSession`."""

    def __init__(self, session: aio.PlayerSession[R]) -> None:
        self.episode, self._session = session.episode, session
        self.reply, self.say, self.leave = blocking(session.reply), blocking(session.say), blocking(session.leave)

    @property
    def result(self) -> Result:
        return self._session.result

    @property
    def ended(self) -> bool:
        return self._session.ended

    @property
    def artifacts(self) -> list[ArtifactMade]:
        return self._session.artifacts


class Story(PlayerSession[Reply]):
    """The blocking form of `fabula.aio.Story`."""

    def __init__(self, story: aio.Story) -> None:
        super().__init__(story)
        self.intake = blocking(story.intake)
        self.answer_intake = blocking(story.answer_intake)
        self.use_artifact = blocking(story.use_artifact)


def _wrap_resumed_session(session: aio.Story | TeamSession) -> Story | PlayerSession[TeamReply]:
    return PlayerSession(session) if isinstance(session, TeamSession) else Story(session)


def _wrap_session[**P, A, B](
    open_session: Callable[P, AbstractAsyncContextManager[A]], wrapper: Callable[[A], B]
) -> Callable[P, AbstractContextManager[B]]:
    """Return a blocking form of `open_session` that yields `wrapper(session)`."""

    @wraps(open_session)
    def enter_session(*args: P.args, **kwargs: P.kwargs) -> Iterator[B]:
        with blocking_context_manager(open_session)(*args, **kwargs) as session:
            yield wrapper(session)

    return contextmanager(enter_session)


ablate = blocking(aio.ablate)
archive = blocking(aio.archive)
artifact = blocking(aio.artifact)
attribute = blocking(aio.attribute)
backup = blocking(aio.backup)
calibrate = blocking(aio.calibrate)
call = blocking(aio.call)
check = blocking(aio.check)
compare = blocking(aio.compare)
delete = blocking(aio.delete)
diff = blocking(aio.diff)
effect = blocking(aio.effect)
export_log = blocking(aio.export_log)
feedback = blocking(aio.feedback)
fleet = blocking_context_manager(aio.fleet)
fleet_status = blocking(aio.fleet_status)
fork = blocking(aio.fork)
forks = blocking(aio.forks)
import_log = blocking(aio.import_log)
intervene = blocking(aio.intervene)
life_bench = blocking(aio.life_bench)
life_compile = blocking(aio.life_compile)
life_credit = blocking(aio.life_credit)
life_export = blocking(aio.life_export)
life_failures = blocking(aio.life_failures)
life_labels = blocking(aio.life_labels)
life_play = _wrap_session(aio.life_play, PlayerSession)
life_play_on = _wrap_session(aio.life_play_on, PlayerSession)
life_repair = blocking(aio.life_repair)
life_reviews = blocking(aio.life_reviews)
life_train = blocking(aio.life_train)
ls = blocking(aio.ls)
pause = blocking(aio.pause)
play = _wrap_session(aio.play, Story)
play_on = _wrap_session(aio.play_on, _wrap_resumed_session)
rank = blocking(aio.rank)
reask = blocking(aio.reask)
record = blocking(aio.record)
report = blocking(aio.report)
restore = blocking(aio.restore)
resume = blocking(aio.resume)
run = blocking(aio.run)
run_cast = blocking(aio.run_cast)
run_team = blocking(aio.run_team)
serve = blocking_context_manager(aio.serve)
show = blocking(aio.show)
state = blocking(aio.state)
study = blocking(aio.study)
sweep = blocking(aio.sweep)
tag = blocking(aio.tag)
tail = blocking_iterator(aio.tail)
verify = blocking(aio.verify)
why = blocking(aio.why)
worker = blocking_context_manager(aio.worker)
