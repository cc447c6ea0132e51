"""Reads a file of tasks. Its suffix selects the format, and the default is one task per line."""

import csv
import io
import json
import re
from itertools import zip_longest
from pathlib import Path
from typing import Any

lazy import yaml

from fabula.agents.validation import reraise_as_bad_input
from fabula.bus.errors import BadInput
from fabula.bus.files import read_limited
from fabula.lab.tables import MAX_BYTES, normalize_heading, read_table
from fabula.scenarios import documents
from fabula.scenarios.conversion import build_unique_dict, normalize_name

TASK_FIELD = "task"
_Rows = dict[str, dict[str, Any]]


def read_tasks(path: Path) -> _Rows:
    """Return the fields of each task by its location, such as `tasks.txt, line 3`. Raise BadInput if it is invalid."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet"):
        raise BadInput(f"{path} is not a text file; save it as CSV UTF-8")
    if suffix in (".csv", ".tsv"):
        tasks = _read_rows(path)
    elif suffix in documents.SUFFIXES:
        tasks = _read_document(path)
    else:
        lines = enumerate(io.StringIO(_read_text(path), newline=None), 1)
        texts = {f"{path}, line {number}": line.strip() for number, line in lines if _has_content(line)}
        parse = _parse_json_line if suffix in (".jsonl", ".ndjson") else _build_row
        tasks = {location: parse(text, location) for location, text in texts.items()}
    if not tasks:
        raise BadInput(f"{path} has no task; add at least one")
    return tasks


def is_task_field(name: object) -> bool:
    return normalize_name(str(name)) == TASK_FIELD


def _has_content(line: str) -> bool:
    """Return False for an empty line, and for the Markdown fence around text that was copied from a chat."""
    return not re.fullmatch(r"(```\w*)?", line.strip())


def _read_text(path: Path) -> str:
    data = read_limited(path, MAX_BYTES)
    try:
        return data.decode(json.detect_encoding(data)).replace("\ufeff", "")
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def _read_rows(path: Path) -> _Rows:
    """`read_table` collapses whitespace, but a task may contain code, so read the cells of its rows again."""
    if not (rows := read_table(path, [TASK_FIELD])):
        return {}
    lines = io.StringIO(_read_text(path), newline=None)
    reader = csv.reader(lines, delimiter=rows[0].separator, skipinitialspace=True)
    headers = ([normalize_heading(cell, [TASK_FIELD]) for cell in cells] for cells in reader)
    header = next(names for names in headers if TASK_FIELD in names)
    if repeated := next((name for name in header if name and header.count(name) > 1), None):
        raise BadInput(f"{path} has two columns named {repeated}; keep one")
    cells_by_line = {reader.line_num: cells for cells in reader}  # noqa: B035
    tasks = {}
    for row in (row for row in rows if _has_content(",".join(cells_by_line[row.line]))):
        row.get_text(TASK_FIELD)
        fields = zip_longest(header, cells_by_line[row.line], fillvalue="")
        tasks[f"{path}, line {row.line}"] = {name: cell.rstrip() for name, cell in fields if name}
    return tasks


def _read_document(path: Path) -> _Rows:
    with reraise_as_bad_input():
        rows = _list_rows(documents.read_document(path), path)
    if path.suffix.lower() not in (".yaml", ".yml"):
        return rows
    # `read_document` leaves YAML's scalars as text, which suits a task, but a measure expects typed fields.
    try:
        typed_items = _get_items(yaml.safe_load(_read_text(path)), path)
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput(f"{path}: {' '.join(str(error).split())}; put quotes around that value") from None
    for row, item in zip(rows.values(), typed_items, strict=True):
        row |= (
            {name: value for name, value in item.items() if not is_task_field(name)} if isinstance(item, dict) else {}
        )
    return rows


def _get_items(document: object, path: Path) -> list[object]:
    items = _get_field(document, "tasks") if isinstance(document, dict) else document or []
    if not isinstance(items, list):
        raise BadInput(f"{path} is not a list of tasks; give a list, at the top level or in the field `tasks`")
    return items


def _list_rows(document: object, path: Path) -> _Rows:
    items = {f"{path}, item {number}": item for number, item in enumerate(_get_items(document, path), 1)}
    return {location: _build_row(item, location) for location, item in items.items()}


def _parse_json_line(line: str, location: str) -> dict[str, Any]:
    try:
        item = json.loads(line, object_pairs_hook=build_unique_dict)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{location}: invalid JSON ({getattr(error, 'msg', error)}); give one value per line") from None
    return _build_row(item, location)


def _build_row(item: object, location: str) -> dict[str, Any]:
    fields = item.items() if isinstance(item, dict) else [(TASK_FIELD, item)] if isinstance(item, str) else []
    row = {TASK_FIELD if is_task_field(name) else name: value for name, value in fields}
    if TASK_FIELD not in row:
        raise BadInput(
            f"{location} is neither a string nor a mapping with the field `task`; "
            "put quotes around a task that contains a colon"
        )
    return row


def _get_field(mapping: dict[str, object], name: str) -> object:
    return next((value for key, value in mapping.items() if normalize_name(str(key)) == name), None)
