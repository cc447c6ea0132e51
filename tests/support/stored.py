"""Loads the fixtures in tests/stored, and compares current values with those that the release produced."""

import importlib
import json
import pkgutil
import tarfile
from functools import cache
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from fabula import aio
from fabula.bus.log.events import Body, get_type_name
from support.stored_actors import ALLOWED_CODE

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
_MESSAGE_MODULES = ("fabula.agents.cast", "fabula.agents.critic", "fabula.agents.feedback", "fabula.lab.life.explainer")


@cache
def read_fixture(name):
    """Return the files in tests/stored/`name`.tar.xz, as bytes by relative path."""
    with tarfile.open(STORED_DIRECTORY / f"{name}.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


def extract_fixture(name, output_directory="."):
    """Extract the fixture `name`, and return the parsed content of its expected.json."""
    with tarfile.open(STORED_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(output_directory, filter="data")
    return json.loads(Path(output_directory, "expected.json").read_bytes())


def list_logs():
    return sorted(name.removesuffix(".expected.json") for name in read_fixture("logs") if "expected" in name)


def extract_log(name):
    """Write the exported log `name` to the working directory, and return its path."""
    path = Path(f"{name}.jsonl")
    path.write_bytes(read_fixture("logs").get(path.name) or (STORED_DIRECTORY / path).read_bytes())
    return path


def load_expected(log_name):
    """Return the `report`, `states` and `calls` that the release read from the log `log_name`."""
    return json.loads(read_fixture("logs")[f"{log_name}.expected.json"])


def parse_events(content):
    return [line for line in map(json.loads, content.splitlines()) if "body" in line]


def load_redis_dump(client, path):
    """Write each key of the JSON dump at `path` to `client`."""
    for key, entry in json.loads(Path(path).read_bytes()).items():
        match entry["type"], entry["value"]:
            case "hash", fields:
                client.hset(key, mapping=fields)
            case "list", items:
                client.rpush(key, *items)
            case "set", members:
                client.sadd(key, *members)
            case "zset", scores:
                client.zadd(key, scores)
            case "stream", entries:
                for entry_id, fields in entries:
                    client.xadd(key, fields, id=entry_id)
            case key_type, _:
                raise ValueError(f"key {key!r} has the unsupported type {key_type!r}")


def convert_to_json(value):
    return json.loads(msgspec.json.encode(value))


def assert_matches_report(report, expected):
    """Like `assert_contains`, but accept any transcript where the release had none, as it did for a custom cast."""
    assert_contains(report, {key: value for key, value in expected.items() if key != "transcript" or value})


def assert_contains(actual, expected, tolerance=1e-9):
    """Assert that `actual`, as JSON, equals `expected`, except that its objects may have additional keys."""
    _compare_values(convert_to_json(actual), expected, "$", tolerance)


def _compare_values(actual, expected, path, tolerance):
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing; the keys are {list(actual)}"
            _compare_values(actual[key], value, f"{path}.{key}", tolerance)
    elif isinstance(expected, list) and isinstance(actual, list):
        assert len(actual) == len(expected), f"{path} has {len(actual)} items, expected {len(expected)}"
        for index, value in enumerate(expected):
            _compare_values(actual[index], value, f"{path}[{index}]", tolerance)
    elif actual != expected:
        is_close = isinstance(expected, float) and actual == pytest.approx(expected, abs=tolerance)
        assert is_close, f"{path} is {actual!r}, expected {expected!r}"


async def assert_replays(episode):
    divergence = (await aio.verify(episode, allow=ALLOWED_CODE)).divergence
    assert divergence is None, divergence


def get_body_types():
    """Return every built-in record and message class, by its type name in a log."""
    for module in _MESSAGE_MODULES:
        importlib.import_module(module)
    body_types, pending = {}, [Body]
    while pending:
        subclasses = pending.pop().__subclasses__()
        body_types |= {
            get_type_name(subclass): subclass for subclass in subclasses if subclass.__module__.startswith("fabula.")
        }
        pending += subclasses
    return body_types


def resolve_stored_type(name):
    """`name` is `module:class`, or the type name of a record or message."""
    return pkgutil.resolve_name(name) if ":" in name else get_body_types()[name]


def describe_type(stored_type):
    """Return the JSON paths of the `accepted` fields and literal values of `stored_type`, and the `required` fields."""
    accepted, required = set(), set()

    def visit(node, path):
        match node:
            case inspect.StructType() | inspect.NamedTupleType() | inspect.DataclassType():
                prefix = f"{path}<{node.tag}>" if getattr(node, "tag", None) else path
                is_array = isinstance(node, inspect.NamedTupleType) or getattr(node, "array_like", False)
                accepted.add(prefix)
                for index, field in enumerate(node.fields):
                    field_path = f"{prefix}.{index if is_array else field.encode_name}"
                    accepted.add(field_path)
                    if field.required:
                        required.add(field_path)
                    visit(field.type, field_path)
            case inspect.LiteralType():
                accepted.update(f"{path}={value}" for value in node.values)
            case inspect.EnumType():
                accepted.update(f"{path}={member.value}" for member in node.cls)
            case inspect.Metadata():
                visit(node.type, path)
            case inspect.UnionType():
                for member in node.types:
                    visit(member, path)
            case inspect.TupleType():
                for index, item_type in enumerate(node.item_types):
                    visit(item_type, f"{path}[{index}]")
            case inspect.CollectionType():
                visit(node.item_type, f"{path}[]")
            case inspect.DictType():
                visit(node.key_type, f"{path}{{key}}")
                visit(node.value_type, f"{path}{{}}")

    visit(inspect.type_info(stored_type), "$")
    return {"accepted": sorted(accepted), "required": sorted(required)}
