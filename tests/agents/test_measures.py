import asyncio
import inspect
import math
import sys
import threading
from decimal import Decimal
from functools import partial

import numpy as np
import pytest
from hypothesis import given, strategies as st

import fabula
from fabula.agents.measure_calls import call_measure
from fabula.agents.measures import Trial, convert_result
from fabula.agents.registry import get_kind
from fabula.engine.config import Config
from fabula.engine.measure_resolver import resolve_measure
from fabula.replay.effect import Scale

TRIAL = Trial([], [], turns=3, fallbacks=0)


def resolve(on):
    return resolve_measure(on, get_kind("program"), Config())


async def evaluate(on):
    return await call_measure(resolve(on), TRIAL)


async def count_turns_async(trial, factor=1):
    await asyncio.sleep(0)
    return factor * trial.turns


class TurnCounter:
    @fabula.measure(0, 10, step=1)
    async def __call__(self, trial):
        return trial.turns


@pytest.mark.parametrize(
    "on", [count_turns_async, partial(count_turns_async, factor=1), TurnCounter(), lambda trial: TurnCounter()(trial)]
)
async def test_async_functions_partials_and_callable_objects_are_measures(on):
    assert (await evaluate(on)).value == 3


@pytest.mark.parametrize(("result", "expected"), [(True, 1), (np.False_, 0), (np.int8(2), 2), (Decimal("0.5"), 0.5)])
def test_booleans_and_numbers_become_floats(result, expected):
    value = convert_result(result, Scale()).value
    assert (type(value), value) == (float, expected)


@pytest.mark.parametrize("result", ["1", np.str_("1"), b"1", [1], {"score": 1}, 1j, np.ones(2)])
def test_other_results_fail_with_their_type(result):
    expected = f"the measure returned {type(result).__name__}, not a number"
    assert convert_result(result, Scale()) == (None, expected, True)


@given(st.floats())
def test_value_is_within_the_declared_range_or_missing(result):
    value, failure, _ = convert_result(result, Scale(0, 0, 1))
    assert bool(failure) if value is None else 0 <= value <= 1 and math.isclose(value, result, abs_tol=1e-6)
    assert value is not None or not 0 <= result <= 1


async def test_value_outside_the_range_or_between_steps_fails():
    failures = [(await evaluate(fabula.measure(0, high, step=2)(count_turns_async))).failure for high in (2, 4)]
    assert failures == [
        "the measure returned 3, outside its range of 0 to 2",
        "the measure returned 3, between its steps of 2 from 0",
    ]


def test_declaration_applies_through_partials_and_objects_and_leaves_the_function_unchanged():
    declared = fabula.measure(0, 10, step=1)(count_turns_async)
    assert inspect.iscoroutinefunction(declared) and resolve(count_turns_async).scale == Scale()
    assert {resolve(on).scale for on in (declared, partial(declared, factor=2), TurnCounter())} == {Scale(1, 0, 10)}


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [((len,), {}), ((1, 0), {}), ((0, math.nan), {}), ((0, 1), {"step": 2}), ((), {"timeout_s": 0})],
)
def test_invalid_declaration_is_rejected(arguments, keywords):
    with pytest.raises(fabula.BadInput, match=r"fabula\.measure"):
        fabula.measure(*arguments, **keywords)


@pytest.mark.parametrize("on", [lambda: 1, lambda trial, expected: 1, fabula.measure(0, 1)(lambda *, trial: 1)])
def test_wrong_signature_is_rejected(on):
    with pytest.raises(fabula.BadInput, match=r"cannot be called with a fabula\.Trial as its only argument"):
        resolve(on)


async def test_sync_measures_run_concurrently_and_do_not_block_the_event_loop():
    barrier = threading.Barrier(3, timeout=60)
    measurements = asyncio.gather(*(evaluate(lambda trial: barrier.wait() >= 0) for _ in range(2)))
    await asyncio.to_thread(barrier.wait)
    assert [measurement.value for measurement in await measurements] == [1, 1]


async def test_measure_that_hangs_gets_a_timeout():
    release = threading.Event()
    for function in (lambda trial: release.wait(), lambda trial: asyncio.Event().wait()):
        measurement = await evaluate(fabula.measure(timeout_s=0.02)(function))
        assert measurement.is_error and "exceeded its timeout of 0.02 s" in measurement.failure
    release.set()


async def test_any_exception_is_a_failure_without_keys(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-0123456789abcdef0123")

    async def raise_timeout(trial):
        raise TimeoutError(f"no answer for {key}")

    functions = (raise_timeout, lambda trial: next(iter(())), lambda trial: sys.exit(3))
    assert [(await evaluate(function)).failure for function in functions] == [
        "the measure raised TimeoutError: no answer for [hidden]",
        "the measure raised StopIteration: ",
        "the measure raised SystemExit: 3",
    ]
