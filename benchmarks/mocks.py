"""Test support code that the benchmarks use."""

import gc
import multiprocessing
import os
import sys
from collections import deque
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import judges, known_effects, programs
from support.chaos import run_chaos
from support.provider import Answer, MockProvider
from support.servers import RedisServer, find_free_port
from support.web import Web

__all__ = [
    "MODEL",
    "Answer",
    "MockProvider",
    "RedisServer",
    "Web",
    "find_free_port",
    "judges",
    "known_effects",
    "programs",
    "run_chaos",
    "start_provider_process",
]

MODEL = "openai/mock"


def _run_provider(latency_s, respond, pipe):
    provider = MockProvider()
    provider.delay_s, provider.requests = lambda request: latency_s.value, deque(maxlen=1)
    provider.respond = respond or provider.respond
    gc.freeze()
    pipe.send(provider.get_environment())
    pipe.recv()


@contextmanager
def start_provider_process(latency_s, respond=None):
    """Start a mock provider in a subprocess, set its environment variables, and yield its mutable latency."""
    latency, (parent_pipe, child_pipe) = multiprocessing.Value("d", latency_s), multiprocessing.Pipe()
    (process := multiprocessing.Process(target=_run_provider, args=(latency, respond, child_pipe), daemon=True)).start()
    os.environ |= parent_pipe.recv() | {"OPENAI_API_KEY": "none"}
    yield latency
    process.kill()
