"""Actors that a worker in another process can import."""

import asyncio
import os
import signal
from pathlib import Path

from fabula import Actor
from fabula.bus.log.events import Outcome
from fabula.bus.log.requests import Request
from support.actors import Done, Go


class ProcessReporter(Actor):
    """Returns the PID of its process. The texts "kill" and "hang once" kill or block that process instead."""

    acts_on, sends = (Go,), (Done,)

    async def act(self, state, message, context):
        if message.text == "kill" and not Path("fixed").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if message.text == "hang once" and not Path("hung").exists():
            Path("hung").touch()
            while True:
                pass

        async def read_pid(_key):
            await asyncio.sleep(0.3)
            return Outcome("ok", str(os.getpid()))

        return [Done((await context.call("work", Request("tool"), read_pid)).text)]


PROCESS_REPORTER = f"{__name__}:ProcessReporter"
