"""Reads a judge's rubric, which is given as text or as a file."""

import io
import json
import os
import re
from pathlib import Path

from fabula.agents.validation import validate_text
from fabula.bus.errors import BadInput
from fabula.bus.files import read_limited

MAX_RUBRIC_CHARACTERS = 20_000
_MAX_FILE_BYTES = 1_000_000
_SUFFIXES = (".md", ".txt")
_PATH_PATTERN = re.compile(r"[\w~./-]*[./][\w-]+", re.ASCII)


def is_rubric_path(text: str) -> bool:
    """Return True if `text` names a Markdown or text file. One with whitespace must exist, or it is a sentence."""
    return text.lower().endswith(_SUFFIXES) and (len(text.split()) == 1 or os.path.isfile(text))  # noqa: PTH113


def load_rubric(source: str | os.PathLike[str]) -> str:
    """Return the text `source`, or that of the file that it names. Raise BadInput if it is empty or too long."""
    if not isinstance(source, str | os.PathLike):
        raise BadInput(f"the rubric is a {type(source).__name__}; give a string, or the path of a file")
    if isinstance(source, str) and not is_rubric_path(source := source.strip()):
        if _PATH_PATTERN.fullmatch(source):
            raise BadInput(f"the rubric {source!r} looks like a path; give a {' or '.join(_SUFFIXES)} file, or text")
        return validate_text(source, "the rubric", MAX_RUBRIC_CHARACTERS)
    data = read_limited(path := Path(source).expanduser(), _MAX_FILE_BYTES)
    try:
        text = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    return validate_text(text, f"the rubric in {path}", MAX_RUBRIC_CHARACTERS)
