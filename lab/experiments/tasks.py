"""The tasks of an experiment: from a list, a file, or recorded episodes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fabula.agents.kind import STORY, TEAM, EpisodeKind
from fabula.agents.measures import Trial
from fabula.agents.program.messages import PROGRAM
from fabula.agents.validation import ensure_list
from fabula.bus.errors import BadInput
from fabula.bus.log.events import BUS, Message
from fabula.bus.log.redaction import Redactor
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.logs import LogSource, is_imported, load_log
from fabula.engine.tags import ARM_TAG, EXPERIMENT_TAG
from fabula.lab.experiments.task_files import TASK_FIELD, is_task_field, read_tasks
from fabula.scenarios.persona import Persona

MAX_TASKS, MAX_METADATA_BYTES = 10_000, 200_000
TaskSource = Iterable[Any] | str | Path


class Task(NamedTuple):
    """`value` is what `record`, `run_team`, `run_cast` or `run` takes, and a measure receives `metadata`.

    A recorded story has no such value, so its `inputs` and `options` stand for it.
    """

    value: Any
    label: str
    metadata: Mapping[str, Any] = frozendict()
    inputs: Sequence[Message] = ()
    options: Mapping[str, Any] = frozendict()


def load_tasks(source: TaskSource, noun: str = "task") -> dict[str, Task]:
    """Return the tasks in `source`, a list or the path of a file, by the location that an error message names."""
    if isinstance(source, str | Path):
        rows = read_tasks(Path(source))
    else:
        rows = {f"{noun} {number}": _build_row(item) for number, item in enumerate(_list_items(source), 1)}
    if not rows:
        raise BadInput("`tasks=` is empty; give at least one task")
    if len(rows) > MAX_TASKS:
        raise BadInput(f"there are {len(rows):,} tasks; give at most {MAX_TASKS:,}")
    tasks = {}
    for location, row in rows.items():
        if (value := row.pop(TASK_FIELD)) is None or value != value or (isinstance(value, str) and not value.strip()):
            raise BadInput(f"{location} is empty; remove it")
        tasks[location] = Task(value, _format_label(value), _convert_metadata(row, location))
    return tasks


async def load_episode_tasks(sources: Sequence[LogSource], kind: EpisodeKind) -> dict[str, Task]:
    """Return each distinct task of the episodes `sources`, with the tags and metadata of the first that has it."""
    tasks: dict[object, tuple[str, Task]] = {}
    for source in sources:
        log, summary = await load_log(source)
        tags = {key: value for key, value in summary.tags.items() if key not in (EXPERIMENT_TAG, ARM_TAG)}
        task = _extract_task(log, kind)._replace(metadata=tags | (log.history.get_start().metadata or {}))
        tasks.setdefault(msgspec.json.encode([task.value, task.inputs]), (f"the task of episode {log.episode}", task))
    return dict(tasks.values())


def _extract_task(log: ExportedLog, kind: EpisodeKind) -> Task:
    history, cast = log.history, log.history.start.cast
    if kind.name == cast == STORY and not (is_imported(history) or history.start.settings.get("person_plays")):
        inputs = [event.body for event in history.messages if event.turn == 0 and event.role == BUS]
        return Task(None, log.episode, inputs=inputs, options={"turns": history.start.settings["turns"]})
    if kind.name not in (PROGRAM, TEAM):
        raise BadInput(f"episode {log.episode} has no task for a {kind.name} cast; give `tasks=`, or use `effect`")
    trial = Trial.from_history(history, log.paragraphs)
    first_message = next((entry.text for entry in trial.transcript if entry.kind == "user"), None)
    if not (value := trial.task or (first_message if is_imported(history) else None)):
        raise BadInput(f"episode {log.episode} was recorded without a task; give `tasks=`")
    return Task(value, _format_label(value))


def _list_items(source: Any) -> list[Any]:
    """Return the items of an iterable, or the rows of a pandas DataFrame."""
    if not (hasattr(source, "to_dict") and hasattr(source, "columns")):
        return ensure_list(source)
    if not any(map(is_task_field, source.columns)):
        raise BadInput(f"`tasks=` has no column named {TASK_FIELD}; rename the one that the agent should receive")
    return list(source.to_dict("records"))


def _build_row(item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping) and any(map(is_task_field, item)):
        return {TASK_FIELD if is_task_field(name) else name: value for name, value in item.items()}
    return {TASK_FIELD: item}


def _convert_metadata(fields: Mapping[str, Any], location: str) -> dict[str, Any]:
    """The metadata is logged with each run, so that a later experiment on that run can use the same measure."""
    try:
        text = msgspec.json.encode(fields).decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"{location} has a field that is not a JSON value ({error}); convert it") from None
    if len(text.encode()) > MAX_METADATA_BYTES:
        raise BadInput(f"the other fields of {location} exceed {MAX_METADATA_BYTES:,} bytes; shorten them")
    return msgspec.json.decode(Redactor().redact(text), type=dict[str, Any]) if fields else {}


def _format_label(value: Any) -> str:
    if isinstance(value, Persona):
        return value.id
    is_text = isinstance(value, str | Path)
    return Redactor().redact(str(value) if is_text else msgspec.json.encode(value, enc_hook=str).decode())
