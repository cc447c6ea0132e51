"""Applies interventions to a fork of an episode, or to a live episode."""

import logging
from collections.abc import Iterable
from contextlib import aclosing

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.kind import RoleChoices, UserMode
from fabula.agents.registry import get_codec, get_kind
from fabula.agents.tools.policy import ToolKinds, parse_declarations
from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput, FabulaError
from fabula.bus.log.events import Intervened
from fabula.bus.runtime import intervention_queue
from fabula.bus.storage.episode_names import EpisodeName
from fabula.bus.storage.tail import follow_episode
from fabula.engine.change_builder import ChangeSet, describe_intervention
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.fork_checks import check_fork
from fabula.engine.fork_plan import ForkRequest, plan_fork
from fabula.engine.intervention_parser import InterventionSource, collect_interventions
from fabula.engine.launcher import OnEvent, launch_fork, observe_episode, run_until_idle
from fabula.engine.logs import LogSource, load_stored_log
from fabula.engine.results import Result
from fabula.engine.role_resolver import AllowedCode, load_user_code
from fabula.engine.runtime import open_runtime
from fabula.engine.tags import TagValues
from fabula.engine.tool_checks import check_live_change
from fabula.engine.transfer import load_parent
from fabula.lab.studies.storage import reject_study_episode


async def fork(
    episode: LogSource,
    do: InterventionSource = (),
    *,
    at: int | str | None = None,
    say: str | None = None,
    use: RoleChoices | None = None,
    model: str | None = None,
    user: UserMode = "stand_in",
    tags: TagValues | None = None,
    tools: ToolKinds | None = None,
    allow_side_effects: Iterable[str] = (),
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_event: OnEvent | None = None,
) -> Result:
    """Run a copy of `episode` with interventions applied, and return its result. Only changed requests are sent.

    `episode` is an id or an exported file. `do` holds the interventions, or paths of files of them. `say` replaces the
    user's input, `use` swaps roles, and `model` swaps every role's model. `at` is the turn or event id of the cut, by
    default the latest that the interventions allow. If a person played, `user` selects the input after the story
    diverges: a labelled "stand_in", the "recorded" input, or the "person" again, through `play_on`. `tools` declares
    the kinds of tools by name, and the external ones in `allow_side_effects` really run. `tags` are added to those
    of the parent, of which `experiment` and `arm` are not inherited. See `run` for the other parameters.

    Raise BadInput if an intervention or the cut is invalid, or if the fork could mishandle a tool.
    """
    async with open_runtime() as runtime:
        log = await load_parent(runtime, episode)
        interventions = collect_interventions(log.history, do, say, use, model, at)
        request = ForkRequest(interventions, at, user, declared=parse_declarations(tools, allow_side_effects))
        plan = plan_fork(log, request, load_config(config), load_user_code(allow))
        await check_fork(plan, is_measured=False)
        if roles := plan.find_changed_prompts():
            logging.getLogger("fabula").warning(
                "An earlier version of Fabula wrote the requests of %s in %s, so this fork sends them again and may "
                "differ for that reason alone. `effect` compares two forks that both use the current prompts.",
                " and ".join(roles),
                log.episode,
            )
        history = plan.build_history(tags=tags)
        return await run_until_idle(observe_episode(await launch_fork(runtime, plan, history), on_event))


class InterventionReceipt(ShortRepr, Struct, frozen=True):
    """`turn` is the turn at which the interventions apply, or None if they are queued until `resume`."""

    episode: str
    turn: int | None
    interventions: list[str]


async def intervene(
    episode: EpisodeName,
    do: InterventionSource = (),
    *,
    say: str | None = None,
    use: RoleChoices | None = None,
    model: str | None = None,
    allow: AllowedCode = (),
    config: ConfigSource = None,
) -> InterventionReceipt:
    """Send interventions to the unfinished `episode`, for its next turn or a later one, and return a receipt.

    If the episode is running, wait until its process logs them between two turns. See `fork` for the parameters. Raise
    BadInput if an intervention is invalid or refused, or the episode has ended, has failed or belongs to a study. Raise
    FabulaError if it ends before another turn begins.
    """
    async with open_runtime() as runtime:
        log = await load_stored_log(runtime, episode)
        episode_id, codec = log.episode, get_codec(log.history.start.cast)
        await reject_study_episode(runtime.store, episode_id)
        if get_kind(log.history.start.cast).runs_program:
            raise BadInput(f"episode {episode_id} is a program, which cannot be changed while it runs; use `fork`")
        if log.history.has_ended:
            raise BadInput(f"episode {episode_id} has ended; `fork` runs a modified copy of it")
        if (await runtime.store.find(episode_id))[1].status == "failed":
            command = f'fabula.fork("{episode_id}", at={log.history.last_turn})'
            raise BadInput(f"episode {episode_id} failed in the middle of a turn; `{command}` can change that turn")
        if not (interventions := collect_interventions(log.history, do, say, use, model)):
            raise BadInput("there is no intervention to send; give one, such as `say=`, `use=` or `do=`")
        changes = ChangeSet(log, log.history.last_turn + 1, load_config(config), load_user_code(allow))
        with_explicit_turn = {describe_intervention(item) for item in interventions if item.turn is not None}
        records = [
            record if record.description in with_explicit_turn else replace(record, turn=intervention_queue.NEXT_TURN)
            for record in changes.add_interventions(interventions).records
        ]
        is_running = (await runtime.store.find(episode_id))[1].status == "running"
        await check_live_change(log.history.get_start(), changes.user_code, is_running=is_running)
        batch_id = await intervention_queue.enqueue_batch(runtime.store, episode_id, records)
        descriptions = [record.description for record in records]
        _, summary = await runtime.store.find(episode_id)
        if summary.status == "waiting" and summary.headline.get("awaiting"):  # no worker has it until it is resumed
            return InterventionReceipt(episode_id, None, descriptions)
        async with aclosing(follow_episode(runtime.store, codec, episode_id)) as events:
            async for _, event in events:
                if isinstance(logged := event.body, Intervened) and logged.letter == batch_id:
                    if logged.refused:
                        raise BadInput(f"the process that runs episode {episode_id} refused: {logged.refused}")
                    return InterventionReceipt(episode_id, logged.turn, descriptions)
        if (await runtime.store.find(episode_id))[1].status == "completed":
            raise FabulaError(f"episode {episode_id} ended before another turn began; use `fork` instead")
    return InterventionReceipt(episode_id, None, descriptions)
