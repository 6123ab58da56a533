"""The semaphore on both stores. On DynamoDB more than 16 permits are sharded."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from handrail.runtime.limits.semaphore import Semaphore
from handrail.runtime.limits.wait_queue import Waiter


@pytest.fixture
def semaphore(engine):
    return Semaphore(engine.store, "pool")


def enqueue(semaphore, limit, holders):
    for index, holder in enumerate(holders):
        semaphore.queue.put(Waiter(f"{index:05}", holder, limit))


def acquire_waiting_permits(semaphore, shards=None):
    admitted = []
    semaphore.admit(lambda waiters: admitted.extend(waiter.holder for waiter in waiters), shards)
    return admitted


def test_semaphore_fills_every_permit_and_hands_each_on_in_order(semaphore):
    holders = [f"run-{index}" for index in range(26)]
    enqueue(semaphore, 20, holders)

    assert acquire_waiting_permits(semaphore) == holders[:20]
    assert semaphore.acquire(20, ["other", holders[19]]) == [holders[19]]
    assert acquire_waiting_permits(semaphore, semaphore.release(holders[19])) == [holders[20]]
    assert acquire_waiting_permits(semaphore, semaphore.release(holders[19])) == []

    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda holder: acquire_waiting_permits(semaphore, semaphore.release(holder)), holders[14:18]
            )
        )
    assert len(semaphore.get_holders()) == 20
    assert len(semaphore.queue.peek(None)) == 1


def test_semaphore_honours_the_permits_that_format_1_stored(semaphore):
    stored = {f"old-{index}": 1.0 for index in range(19)}
    semaphore.store.compare_and_swap("agents-seats/pool", "holders", 0, json.dumps(stored).encode())
    enqueue(semaphore, 20, ["a", "b", "c"])

    assert acquire_waiting_permits(semaphore) == ["a"]
    assert semaphore.acquire(20, ["old-3"]) == ["old-3"]
    assert acquire_waiting_permits(semaphore, semaphore.release("old-3")) == ["b"]
    assert len(semaphore.get_holders()) == 20


def test_semaphore_notifies_again_after_the_admitting_worker_died(semaphore):
    def raise_connection_error(waiters):
        raise ConnectionError

    enqueue(semaphore, 1, ["a", "b"])
    with pytest.raises(ConnectionError):
        semaphore.admit(raise_connection_error)

    assert acquire_waiting_permits(semaphore) == ["a"]


def test_semaphore_reclaim_skips_a_concurrently_renewed_permit(semaphore):
    semaphore.acquire(2, ["resumed", "dead"])
    semaphore.reclaim(lambda holder, acquired_at: semaphore.renew("resumed"))
    assert list(semaphore.get_holders()) == ["resumed"]
