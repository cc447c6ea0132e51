"""Prints streamed text with word wrapping."""

import re

from rich.cells import cell_len
from rich.console import Console

from fabula.cli.terminal import sanitize_text
from fabula.cli.views import get_prose_width

# A word is printed once it is complete. CJK characters are separate tokens, because no spaces divide them.
_TOKEN = re.compile(r"\n|[^\S\n]*(?:[\u2e80-\uffef]|[^\s\u2e80-\uffef]+(?=[\s\u2e80-\uffef]))|[^\S\n]+(?=\n)")


class ProseStream:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._printed = ""
        self._column = 0

    @property
    def is_active(self) -> bool:
        return bool(self._printed)

    def update(self, text: str) -> None:
        """Print the new part of `text`, the full text so far. Start over if it does not extend what was printed."""
        text = sanitize_text(text.lstrip())
        if self._printed.split() and not "".join(text.split()).startswith("".join(self._printed.split())):
            self.discard()
        while token := _TOKEN.match(text, self._realign(text)):
            self._write_token(token[0])

    def finish(self, text: str) -> None:
        self.update(f"{text}\n\n")
        self._printed = ""

    def discard(self) -> None:
        if self._printed:
            self._console.print("\n(That draft was dropped.)\n", style="dim")
        self._printed, self._column = "", 0

    def _realign(self, text: str) -> int:
        """Return the offset of the unprinted part of `text`, whose whitespace may differ from the draft's."""
        if text.startswith(self._printed):
            return len(self._printed)
        ends = [match.end() for match in re.finditer(r"\S", text)]
        self._printed = text[: ends[len("".join(self._printed.split())) - 1]]
        return len(self._printed)

    def _write_token(self, token: str) -> None:
        self._printed += token
        if token == "\n":
            self._column = 0
        elif self._column and self._column + cell_len(token) > get_prose_width(self._console):
            token, self._column = f"\n{token.lstrip()}", cell_len(token.lstrip())
        else:
            self._column += cell_len(token)
        self._console.file.write(token)
        self._console.file.flush()
