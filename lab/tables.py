"""Reads and writes CSV for spreadsheets. Input may have any common separator, a title row and empty rows."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fabula.bus.errors import BadInput
from fabula.bus.files import read_limited
from fabula.scenarios.numbers import parse_number

MAX_BYTES, MAX_LINES = 50_000_000, 1_000_000
_SEPARATORS = ",;\t|"
_MAX_ROWS_TO_HEADER = 50
_INVISIBLE = re.compile("[\ufeff\u200b\u2060]")  # concatenated files contain byte-order marks
_TEXT_HEADING = re.compile("comment|note|remark|reason")
_NUMBER_OR_BLANK = re.compile(r"[-+\d.,]*|n/?a|nan|null|none", re.IGNORECASE)
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_MISSING_VALUES = ("", "-", "na", "n/a", "#n/a", "nan", "null", "none")


class TableRow(NamedTuple):
    path: Path
    separator: str
    line: int
    cells: dict[str, str]
    possible_decimals: dict[str, str]  # by column, digits in the next cell that may be this number's decimals
    text_columns: Collection[str]  # the columns that are followed by a non-numeric column

    def build_error(self, problem: str) -> BadInput:
        return BadInput(f"{self.path}, line {self.line}: {problem}")

    def get_text(self, column: str) -> str:
        if not self.cells[column]:
            raise self.build_error(f"the {column} is empty; fill it in on every row")
        return self.cells[column]

    def get_keyword(self, column: str) -> str:
        """Return the cell in NFKC and lower case, or "" if `column` is absent."""
        return unicodedata.normalize("NFKC", self.cells.get(column, "")).lower()

    def parse_number(self, column: str, *, is_small: bool = False) -> float | None:
        """Return None for a missing value. With `is_small`, both "." and "," are decimal separators."""
        if (text := self.cells[column]).lower() in _MISSING_VALUES:
            return None
        if column in self.possible_decimals and column in self.text_columns:
            raise self.build_error(
                f"the {column} {text} is followed by {self.possible_decimals[column]} in a column of text; "
                f"if it is {text},{self.possible_decimals[column]}, put quotes around it"
            )
        try:
            return parse_number(text, ".," if is_small else "," if self.separator == ";" else ".")
        except ValueError as error:
            raise self.build_error(f"the {column} {error}") from None


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[TableRow]:
    """Return the rows, with only the named columns. An `optional` column is omitted if it is absent or empty."""
    try:
        data = read_limited(path, MAX_BYTES)
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 or UTF-16 text; save it as CSV UTF-8") from None
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise BadInput(f"{path} is over the limit of {MAX_LINES:,} lines; split it")
    lines, columns = io.StringIO(_INVISIBLE.sub("", text), newline=""), (*required, *optional)
    for separator in _SEPARATORS:
        lines.seek(0)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):  # with the wrong separator, a quote may appear unterminated
            for cells in islice(filter(any, reader), _MAX_ROWS_TO_HEADER):
                header = [normalize_heading(cell, columns) for cell in cells]
                if set(required) <= set(header):
                    rows = _RowParser(path, separator, header, columns).parse_rows(lines, reader.line_num)
                    return _drop_empty_columns(list(rows), optional)
    raise BadInput(f"{path} has no header with the columns {', '.join(required)}; add one, and save it as CSV UTF-8")


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return CSV text, escaped so that a spreadsheet evaluates no cell as a formula."""
    cells = ([_escape_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text := io.StringIO()).writerows([header, *cells])
    return text.getvalue()


def map_canonical_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map names that differ only in case, width or a final period to one of them, independently of their order."""
    folded = ((name, unicodedata.normalize("NFKC", name).casefold().rstrip(".")) for name in set(names))
    keys = {name: key.removesuffix(".0") if key[:-2].isdigit() else key for name, key in folded}  # pandas: 2 is 2.0
    canonical = {keys[name]: name for name in sorted(keys, key=lambda name: (-len(name), name.isascii(), name))}
    return {name: canonical[key] for name, key in keys.items()}


def normalize_heading(heading: str, columns: Collection[str]) -> str:
    """Convert `Better Action?` to `better_action`, and `Personas` to `persona`."""
    name = "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", heading).lower()))
    return name.removesuffix("s") if name.removesuffix("s") in columns else name


class _RowParser:
    def __init__(self, path: Path, separator: str, header: list[str], columns: Sequence[str]) -> None:
        for name in (column for column in columns if header.count(column) > 1):
            raise BadInput(f"{path} has two columns named {name}; keep one")
        self._path, self._separator, self._width = path, separator, len(header)
        self._indexes = {name: header.index(name) for name in columns if name in header}
        # An unquoted decimal comma moves a number's decimals into the next column.
        next_indexes = {name: index + 1 for name, index in self._indexes.items() if index + 1 < len(header)}
        self._next_indexes = next_indexes if separator == "," else {}
        self._text_columns = {name for name, index in self._next_indexes.items() if _TEXT_HEADING.search(header[index])}

    def parse_rows(self, lines: Iterator[str], header_line: int) -> Iterator[TableRow]:
        # Without `strict`, an unterminated quote would consume the rest of the file.
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        collapse_whitespace, line = cache(lambda cell: " ".join(cell.split())), header_line
        try:
            for raw_cells in reader:
                line, cells = header_line + reader.line_num, list(map(collapse_whitespace, raw_cells))
                if any(cells) and not self._is_header(row := self._parse_row(line, cells)):
                    yield row
        except csv.Error as error:
            raise BadInput(
                f"{self._path}, from line {line + 1}: {error}; look for a quote that is never closed"
            ) from None

    def _parse_row(self, line: int, cells: list[str]) -> TableRow:
        values = {name: cells[index] if index < len(cells) else "" for name, index in self._indexes.items()}
        row = TableRow(self._path, self._separator, line, values, {}, self._text_columns)
        last_index = max(self._indexes.values())
        for name, index in () if self._is_header(row) else self._next_indexes.items():
            if index >= len(cells) or not _NUMBER_OR_BLANK.fullmatch(cells[index]):
                self._text_columns.add(name)
            elif values[name].isdigit() and cells[index].isdigit() and len(cells[index]) <= 2:
                row.possible_decimals[name] = cells[index]
        # A decimal comma in the last used column shifts later cells right, so the surplus cells may all be empty.
        if len(cells) > self._width and (
            any(cells[self._width :])
            or (self._separator == "," and cells[last_index].isdigit() and cells[last_index + 1].isdigit())
        ):
            raise row.build_error(
                f"the row has more cells than the header; put quotes around a cell that contains {self._separator!r}"
            )
        return row

    def _is_header(self, row: TableRow) -> bool:
        """Return True if `row` repeats the header, as happens in concatenated files."""
        cells = row.cells.items()
        return all(cell[:1].lower() == name[0] and normalize_heading(cell, [name]) == name for name, cell in cells)


def _drop_empty_columns(rows: list[TableRow], optional: Sequence[str]) -> list[TableRow]:
    for name in optional:
        if not any(row.cells.get(name) for row in rows):
            for row in rows:
                row.cells.pop(name, None)
    return rows


def _escape_cell(cell: str) -> str:
    line = " ".join("".join(character if character.isprintable() else " " for character in cell).split())
    # In locales where the separator is a semicolon, a spreadsheet starts a new cell after each one.
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_PREFIXES) else part for part in line.split(";"))
