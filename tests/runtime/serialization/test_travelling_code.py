"""Exceptions, classes that go by value, and modules that are loaded without their package."""

import importlib
import pickle
import sys
import threading

import pytest

from envherd._runtime.serialization import classes, pickling, standalone
from envherd._runtime.serialization.exceptions import Place, Raised


class TakesTwo(Exception):
    def __init__(self, joint, angle):
        super().__init__(f"{joint} is at {angle}")
        self.angle = angle


def sent(error):
    try:
        raise error
    except Exception as caught:
        return pickle.loads(pickle.dumps(Raised.capture(caught, Place("step"))))


def test_an_exception_whose_constructor_differs_from_its_args_arrives_whole():
    raised = sent(TakesTwo("knee", 3))
    copy = raised.load()
    assert (type(copy), str(copy), copy.angle) == (TakesTwo, "knee is at 3", 3)
    assert raised.frames[0].function == "sent" and raised.types[:2] == ("TakesTwo", "Exception")


def test_an_exception_that_cannot_be_pickled_keeps_its_text():
    raised = sent(ValueError("held", threading.Lock()))
    assert raised.load() is None and "held" in raised.text and "ValueError" in raised.traceback


def test_a_class_that_comes_home_is_the_original_and_keeps_its_state():
    class Level:
        number = 1

    data = pickling.dumps(Level())
    Level.number = 2
    assert type(pickling.loads(data)) is Level and Level.number == 2


def test_a_class_that_arrives_again_takes_only_what_its_sender_changed():
    class Level:
        number = 1
        visits = 0

    classes.token_of(Level)
    unchanged = pickling.dumps(Level)
    Level.number = 2
    changed = pickling.dumps(Level)
    Level.number = 1
    classes.inherit(Level, pickling.digest)  # from here on it is a worker's
    Level.visits = 5
    pickling.loads(unchanged)
    assert (Level.number, Level.visits) == (1, 5)
    pickling.loads(changed)
    assert (Level.number, Level.visits) == (2, 5)


@pytest.fixture
def heavy_package(script, tmp_path, monkeypatch):
    script("from heavy.light import Wrapper", "heavy/__init__.py")
    script("class Wrapper: pass", "heavy/light.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in ("heavy", "heavy.light"):
        sys.modules.pop(name, None)


def test_a_module_loads_without_its_package_which_later_gets_the_same_classes(heavy_package):
    wrapper = standalone.member("heavy.light", "Wrapper")
    assert "heavy" not in sys.modules
    assert importlib.import_module("heavy").Wrapper is wrapper
