"""The blocking API inside a running event loop."""

import asyncio
import os
import signal

import pytest

import fabula
from support.stories import MOCK


def test_ctrl_c_stops_a_blocking_call_inside_a_running_loop(provider):
    def interrupt(request):
        provider.delay_s = lambda request: 0
        os.kill(os.getpid(), signal.SIGINT)
        return 60

    async def run_cell():
        handler = signal.getsignal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            fabula.run(turns=1, model=MOCK)
        assert signal.getsignal(signal.SIGINT) is handler
        (result,) = fabula.ls()
        assert result.status not in ("running", "completed")
        return fabula.resume(result)

    provider.delay_s = interrupt
    assert asyncio.run(run_cell()).status == "completed"
