"""Checks every stored field and literal value, including those that no fixture contains."""

import json

import pytest

from support.stored import describe_type, extract_log, list_logs, parse_events, read_fixture, resolve_stored_type

# A key is a type name in a log, or `module:class`. Add an entry to MOVED_CLASSES if such a class moves or is renamed.
RELEASED_SCHEMAS = json.loads(read_fixture("schemas")["expected.json"])
MOVED_CLASSES = {
    "fabula.agents.cast:PartSettings": "fabula.agents.roles:RoleSettings",
    "fabula.api.config:Config": "fabula.engine.config:Config",
    "fabula.api.sweep_plan:Design": "fabula.lab.experiments.sweep_plan:Design",
    "fabula.bus.archive.folder:Contents": "fabula.bus.storage.archive.tree_file:Contents",
    "fabula.bus.fleet.jobs:Order": "fabula.bus.fleet.jobs:InputCommand",
    "fabula.bus.private.program:Program": "fabula.bus.storage.embedded.executable:ServerExecutable",
    "fabula.bus.summary:Summary": "fabula.bus.log.summary:Summary",
    "fabula.lab.life.labels:Key": "fabula.lab.life.labels:SheetKey",
    "fabula.lab.study:Design": "fabula.lab.studies.design:Design",
    "fabula.lab.study:Task": "fabula.lab.studies.design:Task",
}


@pytest.mark.parametrize("name", RELEASED_SCHEMAS)
def test_type_accepts_every_released_field_and_requires_no_new_field(name):
    released, current = RELEASED_SCHEMAS[name], describe_type(resolve_stored_type(MOVED_CLASSES.get(name, name)))

    assert [path for path in released["accepted"] if path not in current["accepted"]] == []
    newly_required = set(current["required"]) - set(released["required"])
    # A required field of a new struct is compatible, since no released value contains that struct.
    assert [path for path in newly_required if path.rpartition(".")[0] in released["accepted"]] == []


def test_stored_logs_contain_every_released_record_and_message_type():
    logged_types = {event["type"] for name in list_logs() for event in parse_events(extract_log(name).read_bytes())}

    assert {name for name in RELEASED_SCHEMAS if ":" not in name} <= logged_types
