import asyncio

import pytest

import aps
from aps.coq import CoQueue, Signal, turn


async def count(log, name, turns):
    for _ in range(turns):
        log.append(name)
        await turn()


async def fail(text):
    raise ValueError(text)


async def park(signal):
    await signal


async def test_equals_take_turns_and_the_urgent_go_first():
    queue, log = CoQueue(), []
    for name, priority in ("a", 0), ("b", 0), ("!", 1):
        queue.put(count(log, name, 2), queue.begin(1, priority))
    await queue.wait()
    assert "".join(log) == "!!abab"


async def test_an_urgent_coroutine_overtakes_at_the_next_turn():
    queue, log = CoQueue(), []

    async def large():
        await count(log, "a", 1)
        queue.put(count(log, "!", 1), queue.begin(1, priority=1))
        await count(log, "a", 2)

    queue.put(large(), queue.begin(1))
    await queue.wait()
    assert "".join(log) == "aa!a"


async def test_a_job_starts_only_after_those_it_follows():
    queue, log = CoQueue(), []
    first = queue.put(count(log, "a", 3), queue.begin(1))
    queue.put(count(log, "b", 1), queue.begin(1, priority=9), after=[first])
    await queue.wait()
    assert "".join(log) == "aaab"


async def test_work_advances_with_nobody_waiting():
    queue, log = CoQueue(), []
    queue.put(count(log, "a", 2), queue.begin(1))
    await asyncio.sleep(0)
    assert (log, len(queue)) == (["a", "a"], 0)


async def test_wait_raises_the_first_failure_once_and_only_when_the_queue_is_empty():
    queue = CoQueue()
    signal = Signal(queue)
    for work in fail("first"), fail("second"), park(signal):
        queue.put(work, queue.begin(1))
    waiting = asyncio.create_task(queue.wait())
    await asyncio.sleep(0)
    assert not waiting.done()
    signal.fire()
    queue.run()
    with pytest.raises(ValueError, match="first"):
        await waiting
    await queue.wait()


async def test_a_failure_that_was_awaited_is_not_raised_again():
    queue = CoQueue()
    queue.put(fail("seen"), operation := queue.begin(1))
    with pytest.raises(ValueError, match="seen"):
        await operation
    await queue.wait()


async def test_the_queue_is_bounded_and_abort_empties_it():
    queue = CoQueue(capacity=3)
    operation, signal = queue.begin(2), Signal(queue)
    queue.put(park(signal), operation, after=[queue.put(park(signal), operation)])
    queue.run()
    with pytest.raises(aps.LimitError, match="wait"):
        queue.begin(2)
    queue.abort(aps.UnavailableError("gone"))
    signal.fire()
    queue.run()
    assert len(queue) == 0
    with pytest.raises(aps.UnavailableError, match="gone"):
        await operation
