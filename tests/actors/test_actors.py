"""Delivery, back-pressure, weights, failures and closing."""

import itertools
import logging
import operator
import os
import pickle
import random
import signal
import threading
import time

import numpy as np
import pytest
from marks import posix_only
from support import hang, kill, note, report, segfault, wait_until, wait_until_gone

import envherd
from envherd import Actors
from envherd._runtime.ipc.channel import READER_ASLEEP
from envherd._runtime.ipc.status import BEAT

pytestmark = pytest.mark.by_value


def count_up(actor):
    for number in itertools.count():
        actor.send(number)


def echo_weights(actor):
    while True:
        actor.send(actor.weights(wait=True))


def sent(actors):
    return [row.steps for row in actors.stats()]


fields = operator.attrgetter("actor", "data", "weights_version")

# Delivery


def test_iteration_delivers_everything_in_order_and_ends():
    def act(actor):
        for number in range(100 * actor.index):
            actor.send(number)

    with Actors(act, 3) as actors:
        messages = list(actors)
        assert sent(actors) == [0, 100, 200]
        assert (list(actors), actors.gather(), actors.recv()) == ([], [], None)
    for index in range(3):
        assert [message.data for message in messages if message.actor == index] == list(range(100 * index))
    assert {message.weights_version for message in messages} == {None}


@pytest.mark.parametrize("size", [10, 20_000, 3_000_000])
def test_an_item_is_a_snapshot_and_the_learner_s_own(size):
    def act(actor):
        array = np.zeros(size, np.int16)
        for number in range(12):
            array[:] = number
            actor.send({"array": array})
            array[:] = -1

    kept = {}
    with Actors(act, 1) as actors:
        for number, message in enumerate(actors):
            message.data["array"] += 100
            if number % 3 == 0:
                kept[number] = message.data["array"][1:]
    assert len(kept) == 4
    assert all((array == number + 100).all() for number, array in kept.items())


def test_gather_takes_one_from_each_that_has_not_ended():
    def act(actor):
        for number in range(3 - actor.index):
            actor.send(number)

    with Actors(act, 3) as actors:
        rounds = [[(message.actor, message.data) for message in batch] for batch in iter(actors.gather, [])]
    assert rounds == [[(0, 0), (1, 0), (2, 0)], [(0, 1), (1, 1)], [(0, 2)]]


def test_a_timeout_names_who_is_late_and_loses_nothing():
    def act(actor):
        if actor.index:
            actor.weights(wait=True)
        actor.send(actor.index)
        actor.weights(wait=True)
        actor.weights(wait=True)

    with Actors(act, 2) as actors:
        wait_until(lambda: sent(actors) == [1, 0])
        with pytest.raises(TimeoutError, match=r"actor 1 within 0\.05 seconds"):
            actors.gather(timeout=0.05)
        actors.publish("go")
        assert [message.data for message in actors.gather()] == [0, 1]
        with pytest.raises(TimeoutError, match="actors 0-1"):
            actors.recv(timeout=0)
        with pytest.raises(ValueError, match="timeout"):
            actors.recv(timeout=-1)


def test_an_item_that_cannot_be_pickled_is_refused_by_name():
    def act(actor):
        try:
            actor.send({"frames": np.zeros(100_000), "guard": threading.Lock()})
        except pickle.PicklingError as error:
            actor.send(str(error))

    with Actors(act, 1) as actors:
        [message] = actors
    assert "the item cannot be pickled: the key 'guard' is a lock" in message.data


def test_an_item_that_cannot_be_loaded_spoils_no_other():
    class Unloadable:
        def __reduce__(self):
            return int, ("seven",)

    def act(actor):
        for item in ["first", "second"] if actor.index == 0 else [Unloadable(), "next"]:
            actor.send(item)

    with Actors(act, 2) as actors:
        with pytest.raises(envherd.RemoteError, match=r"actor 1 cannot be unpickled.*seven"):
            actors.gather()
        assert [message.data for message in actors.gather()] == ["first", "next"]


def test_a_script_s_own_classes_travel_both_ways(run_file):
    done = run_file("own_classes.py")
    assert done.stdout == "True True\n"


# Back-pressure


@pytest.mark.parametrize("size", [1, 9_000_000])
def test_send_blocks_at_capacity_whatever_the_size(size, tmp_path):
    def act(actor):
        for number in itertools.count():
            actor.send(np.zeros(size, np.uint8))
            note(tmp_path, number)

    with Actors(act, 1, capacity=3) as actors:
        for allowed in (3, 4):
            wait_until((tmp_path / str(allowed - 1)).exists)  # with no call that could move an item
            wait_until(lambda: is_blocked(actors))
            assert len(os.listdir(tmp_path)) == allowed
            next(actors)


def is_blocked(actors):
    process = actors._group.workers[0].process
    return process.outward[READER_ASLEEP] if actors._group.shares_memory else process.status.words[BEAT] > 2


def test_waiting_on_the_learner_is_no_timeout():
    def act(actor):
        for number in range(2):
            actor.send(number)
        actor.send(actor.weights(wait=True))

    with Actors(act, 1, capacity=1, timeout=1) as actors:
        for number in range(2):
            until = time.monotonic() + 1.5
            wait_until(lambda: actors.stats() and time.monotonic() > until)  # noqa: B023
            assert next(actors).data == number
        actors.publish("late")
        assert [message.data for message in actors] == ["late"]


def test_actors_with_items_are_served_in_turn():
    with Actors(count_up, 3, capacity=10) as actors:
        wait_until(lambda: sent(actors) == [10] * 3)
        assert [next(actors).actor for _ in range(30)] == [0, 1, 2] * 10


# Weights


def test_rounds_see_each_version_once():
    with Actors(echo_weights, 2, weights=np.zeros(1)) as actors:
        for version in range(15):
            assert actors.weights_version == version
            for message in actors.gather():
                assert message.weights_version == version
                np.testing.assert_array_equal(message.data, np.full(2**version, version))
            weights = np.full(2 ** (version + 1), version + 1)
            assert actors.publish(weights) == version + 1
            weights[:] = -1


def test_without_first_weights_a_wait_is_for_the_first_publish():
    def act(actor):
        actor.send(actor.weights())
        actor.send(actor.weights(wait=True))
        actor.send(actor.weights() is actor.weights())

    with Actors(act, 1) as actors:
        assert fields(next(actors)) == (0, None, 0)
        actors.publish(["first"])
        assert list(map(fields, actors)) == [(0, ["first"], 1), (0, True, 1)]


def test_publish_does_not_wait_for_an_actor_which_then_reads_the_newest(tmp_path):
    def act(actor):
        wait_until((tmp_path / "go").exists)
        actor.send(actor.weights()[-1])

    with Actors(act, 1) as actors:
        for version in range(1, 51):
            actors.publish(np.full(100_000, version))
        with pytest.raises(pickle.PicklingError, match="the weights cannot be pickled: item 0"):
            actors.publish([threading.Lock()])
        note(tmp_path, "go")
        assert list(map(fields, actors)) == [(0, 50, 50)]


def test_another_thread_may_publish_and_close_while_one_waits():
    seen = []

    def listen():
        try:
            for message in actors:
                seen.append(message.data)
        except envherd.WorkerError as error:
            seen.append(str(error))

    with Actors(echo_weights, 1) as actors:
        listener = threading.Thread(target=listen)
        listener.start()
        for number in range(20):
            actors.publish(number)
            wait_until(lambda: number in seen)  # noqa: B023
    listener.join()
    assert seen == [*range(20), "the workers have been closed"]


def test_a_learner_that_forgets_to_publish_is_told(recwarn):
    def warned():
        with pytest.raises(TimeoutError):
            actors.gather(timeout=0.4)
        return any("actors 0-1, waiting in turn for new weights" in str(each.message) for each in recwarn)

    with Actors(echo_weights, 2, weights=0, warn_after=0.2) as actors:
        actors.gather()
        wait_until(warned)


def test_seeds_are_distinct_and_repeat_only_when_asked():
    def act(actor):
        actor.send((actor.seed, random.random(), np.random.random()))

    def draws(seed):
        with Actors(act, 2, seed=seed) as actors:
            return [message.data for message in actors.gather()]

    first = draws(7)
    assert first == draws(7)
    assert len({number for each in (*first, *draws(None)) for number in each}) == 12


# Failures


def raise_key_error():
    raise KeyError("no such trace")


@pytest.mark.parametrize(
    ("fail", "kind", "words"),
    [
        (raise_key_error, KeyError, "in raise_key_error"),
        (lambda: next(iter([])), RuntimeError, "StopIteration"),
        (lambda: os._exit(3), envherd.WorkerCrashed, "3"),
        (segfault, envherd.WorkerCrashed, "in segfault"),
        (hang, envherd.WorkerTimeout, "in hang"),
    ],
)
def test_a_failure_is_raised_after_what_was_sent_and_the_others_go_on(fail, kind, words):
    def act(actor):
        if actor.index == 0:
            actor.send(actor.weights(wait=True))
            return
        for number in range(3):
            actor.send(number)
        fail()

    with Actors(act, 2, capacity=3, timeout=1 if fail is hang else None) as actors:
        wait_until(lambda: actors.stats()[1].state in ("failed", "idle"))
        assert [next(actors).data for _ in range(3)] == [0, 1, 2]
        with pytest.raises(kind) as caught:
            next(actors)
        actors.publish("still here")
        assert [message.data for message in actors] == ["still here"]
    assert "actor 1" in report(caught.value)
    assert words in report(caught.value)


def test_a_restarted_actor_has_the_newest_weights_and_replays_no_round(caplog):
    def act(actor):
        while True:
            actor.send((actor.weights(wait=True), actor.seed))

    seeds = set()
    with Actors(act, 2, weights=0, max_restarts=2) as actors:
        for version in range(6):
            if version in (1, 3):
                wait_until(lambda: sent(actors) == [version + 1] * 2)  # noqa: B023
                kill(actors.stats()[0].pid)
                wait_until(lambda: actors.stats()[0].state == "failed")
            batch = actors.gather()
            assert [message.data[0] for message in batch] == [version] * 2
            assert not any(message.gap for message in batch)
            seeds |= {message.data[1] for message in batch}
            actors.publish(version + 1)
        assert [row.restarts for row in actors.stats()] == [2, 0]
    assert len(seeds) == 4
    assert caplog.text.count("restarting worker 0") == 2


@pytest.mark.parametrize(("items", "window", "restarts"), [(1, None, 1), (0, 1e-6, 1), (1, 1e-6, 3)])
def test_the_window_forgives_only_an_actor_that_gets_somewhere(items, window, restarts):
    def act(actor):
        for _ in range(items if envherd.worker_info().restarts < 3 else 0):
            actor.send("item")
        raise ValueError("again")

    with Actors(act, 1, max_restarts=1, restart_window=window) as actors:
        with pytest.raises(ValueError, match="again") as caught:
            list(actors)
        assert actors.stats()[0].restarts == restarts
    assert "used up max_restarts=1" in report(caught.value)


def test_a_failure_that_was_never_reached_is_logged_at_close(caplog):
    with caplog.at_level(logging.WARNING), Actors(lambda actor: raise_key_error(), 1) as actors:
        wait_until(lambda: actors.stats()[0].state == "idle")
    assert "no such trace" in caplog.text


def test_actors_that_fail_alike_are_raised_by_name_then_counted(caplog):
    def act(actor):
        if actor.index == 0:
            actor.send("unread")
            actor.send("unread")
        raise_key_error()

    with Actors(act, 3) as actors:
        wait_until(lambda: {row.state for row in actors.stats()} == {"idle"})
        next(actors)
        with pytest.raises(KeyError) as caught:
            next(actors)
    assert "actor 1" in report(caught.value)
    assert caplog.messages == ["envherd: other actors failed as actor 1 did: 0, 2"]


def test_only_the_actor_s_own_thread_may_send():
    def act(actor):
        from concurrent.futures import ThreadPoolExecutor

        ThreadPoolExecutor().submit(actor.send, 1).result()

    with Actors(act, 1) as actors, pytest.raises(RuntimeError, match="must be called by the thread"):
        next(actors)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"act": 3}, TypeError, "act must be a function"),
        ({"act": lambda actor: (yield)}, TypeError, "generator"),
        ({"num_actors": 0}, ValueError, "num_actors must be at least 1"),
        ({"capacity": 1.5}, TypeError, "capacity must be an integer"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"max_restart": 1}, TypeError, "max_restarts"),
        ({"weights": {"w": threading.Lock()}}, pickle.PicklingError, "the key 'w'"),
    ],
)
def test_bad_arguments(arguments, kind, words):
    with pytest.raises(kind, match=words):
        Actors(**{"act": count_up, **arguments})


# Ending


def test_leaving_the_block_releases_every_actor(tmp_path):
    def act(actor):
        try:
            actor.send("running")
            if actor.index == 0:
                count_up(actor)
            elif actor.index == 1:
                actor.weights(wait=True)
            wait_until(lambda: actor.stopping)
            note(tmp_path, f"{actor.index} returned")
        finally:
            note(tmp_path, f"{actor.index} stopping={actor.stopping}")

    threads = set(threading.enumerate())
    with Actors(act, 3) as actors:
        actors.gather()
        # An item arrives before its `send` returns, and closing would unwind that call.
        wait_until(lambda: all(sent(actors)))
        pids = [row.pid for row in actors.stats()]
    assert sorted(os.listdir(tmp_path)) == ["0 stopping=True", "1 stopping=True", "2 returned", "2 stopping=True"]
    wait_until_gone(pids)
    wait_until(lambda: set(threading.enumerate()) <= threads)
    actors.close()
    assert {row.state for row in actors.stats()} == {"closed"}
    for call in (actors.recv, actors.gather, lambda: actors.publish(1)):
        with pytest.raises(envherd.WorkerError, match="closed"):
            call()


def test_actors_that_are_dropped_end():
    actors = Actors(count_up, 1)
    pid = actors.stats()[0].pid
    del actors
    wait_until_gone([pid])


@posix_only
def test_ctrl_c_in_a_wait_loses_nothing():
    def act(actor):
        actor.send(actor.weights(wait=True) if actor.index else "early")

    with Actors(act, 2) as actors:
        timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            actors.gather()
        actors.publish("late")
        assert [message.data for message in actors.gather()] == ["early", "late"]
