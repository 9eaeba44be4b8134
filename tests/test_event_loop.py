"""The event loop runs coroutines on its own thread, and their heavy work on the caller's."""

import asyncio
import os
import signal
import threading

import pytest

from reelrl.errors import InputError, Interrupted
from reelrl.event_loop import gather
from reelrl.jobs.stop import StopSignal
from scripted import PATIENCE_S, event_loop


@pytest.fixture
def loop():
    with event_loop() as running:
        yield running


async def wait_for_cancellation(cancelled):
    try:
        await asyncio.sleep(PATIENCE_S)
    except asyncio.CancelledError:
        cancelled.set()
        raise


def test_results_keep_their_order_when_coroutines_finish_in_reverse(loop):
    finished, turns = [], [asyncio.Event() for _ in range(4)]

    async def after_the_next(number):
        if number < 3:
            await asyncio.wait_for(turns[number + 1].wait(), PATIENCE_S)
        finished.append(number)
        turns[number].set()
        return number

    assert loop.run_all(map(after_the_next, range(4))) == [0, 1, 2, 3]
    assert finished == [3, 2, 1, 0]
    assert loop.run_all([]) == []


@pytest.mark.parametrize("nested", [False, True])
def test_the_first_error_cancels_its_siblings_and_is_raised_as_it_is(loop, nested):
    cancelled, error, context = threading.Event(), InputError("first"), KeyError("context")

    async def fail():
        try:
            raise context
        except KeyError:
            raise error  # noqa: B904

    async def fail_when_cancelled():
        try:
            await asyncio.sleep(PATIENCE_S)
        finally:
            raise ValueError("second")

    with pytest.raises(InputError) as raised:
        loop.run_all([fail_when_cancelled(), wait_for_cancellation(cancelled), gather([fail()]) if nested else fail()])
    assert cancelled.is_set()
    assert raised.value is error and error.__context__ is context and not error.__suppress_context__


def test_compute_runs_on_the_calling_thread(loop):
    async def threads():
        return threading.current_thread(), await loop.compute(threading.current_thread)

    of_coroutine, of_work = loop.run(threads())
    assert of_work is threading.current_thread() and of_coroutine is not of_work


def test_coroutines_go_on_during_compute(loop):
    started, answered = threading.Event(), threading.Event()

    async def answer():
        await asyncio.to_thread(started.wait, PATIENCE_S)
        answered.set()

    assert loop.run_all([loop.compute(lambda: started.set() or answered.wait(PATIENCE_S)), answer()]) == [True, None]


def test_an_error_in_compute_reaches_the_coroutine(loop):
    async def recover():
        with pytest.raises(ZeroDivisionError):
            await loop.compute(lambda: 1 / 0)
        return await loop.compute(lambda: "recovered")

    assert loop.run(recover()) == "recovered"


def test_work_that_was_cancelled_is_not_computed(loop):
    computed, cancelled = [], threading.Event()

    async def cancel_queued_work():
        blocking = asyncio.create_task(loop.compute(lambda: cancelled.wait(PATIENCE_S)))
        queued = asyncio.create_task(loop.compute(lambda: computed.append("cancelled")))
        await asyncio.sleep(0)
        queued.cancel()
        await asyncio.wait([queued])
        cancelled.set()
        await blocking
        await loop.compute(lambda: computed.append("wanted"))

    loop.run(cancel_queued_work())
    assert computed == ["wanted"]


def test_work_that_is_queued_between_two_runs_is_computed_in_the_second(loop):
    returned, queued = threading.Event(), threading.Event()

    async def in_background():
        await asyncio.to_thread(returned.wait, PATIENCE_S)
        asyncio.get_running_loop().call_soon(queued.set)
        return await loop.compute(lambda: "computed")

    async def start():
        return asyncio.create_task(in_background())

    task = loop.run(start())
    returned.set()
    assert queued.wait(PATIENCE_S)
    assert loop.run(asyncio.wait_for(task, PATIENCE_S)) == "computed"


@pytest.mark.parametrize("while_computing", [False, True])
def test_a_signal_interrupts_the_run_and_cancels_its_coroutines(loop, while_computing):
    cancelled, stop, caught = threading.Event(), StopSignal(), []

    async def send_signal():
        if not while_computing:
            return os.kill(os.getpid(), signal.SIGTERM)
        try:
            await loop.compute(lambda: signal.raise_signal(signal.SIGTERM))
        except Exception as error:  # as a plug-in might
            caught.append(error)

    with stop.watching(), pytest.raises(Interrupted), stop.interruptible():
        loop.run_all([wait_for_cancellation(cancelled), send_signal()])
    assert cancelled.wait(PATIENCE_S) and not caught
    assert loop.run(loop.compute(lambda: "still usable")) == "still usable"  # to put the servers to sleep
