"""Reads the player's input from a terminal or a pipe."""

import asyncio
import os
import select
import sys
from collections.abc import Collection

lazy from prompt_toolkit import PromptSession
lazy from prompt_toolkit.output import create_output
lazy from prompt_toolkit.patch_stdout import patch_stdout

_POLL_INTERVAL_S = 0.02
_MAX_BUFFER_BYTES = 1_000_000


class LineReader:
    def __init__(self) -> None:
        self.is_terminal = sys.stdin.isatty()
        self._buffer = b""
        self._closed = False

    async def read_line(self, prompt: str) -> str | None:
        """Return the next line, or None at end of input or on Ctrl-C."""
        if self.is_terminal and b"\n" not in self._buffer:
            return await _prompt_line(prompt)
        while self._fill_buffer() and b"\n" not in self._buffer:  # noqa: ASYNC110 - a file cannot be awaited
            await asyncio.sleep(_POLL_INTERVAL_S)
        if not self._buffer:
            return None
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line.decode("utf-8-sig", errors="replace").strip()

    async def wait_for_command(self, commands: Collection[str]) -> str:
        """Return the first of `commands` to arrive. Lines buffered earlier are left for `read_line`."""
        self._fill_buffer()
        offset = self._buffer.rfind(b"\n") + 1
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            self._fill_buffer()
            for line in self._buffer[offset:].decode(errors="replace").split("\n")[:-1]:
                if line.strip().lower() in commands:
                    return line.strip().lower()

    def _fill_buffer(self) -> bool:
        """Read the available input without blocking. Return False at end of input, or if the buffer is full."""
        while not self._closed and len(self._buffer) < _MAX_BUFFER_BYTES:
            if not select.select([sys.stdin], [], [], 0)[0]:
                return True
            data = os.read(sys.stdin.fileno(), 65_536)
            self._buffer, self._closed = self._buffer + data, not data
        return False


async def _prompt_line(prompt: str) -> str | None:
    session: PromptSession[str] = PromptSession(output=create_output(always_prefer_tty=True))
    try:
        # Output that arrives during input, such as an artifact, is printed above the prompt.
        with patch_stdout(raw=True):
            return (await session.prompt_async(prompt, handle_sigint=False)).strip()
    except EOFError, KeyboardInterrupt:
        return None
