"""What survives a pickle, and what the error says where nothing does. No process is started."""

import functools
import io
import pickle
import sys
import threading
import traceback
import types

import numpy as np
import pytest
from support import assert_same

from envherd._program import modules
from envherd._program.reach import Reach
from envherd._runtime.serialization import pickling, preload
from envherd._runtime.serialization.sharing import Sharing


def copy_of(value):
    return pickling.loads(pickling.dumps(value))


@pytest.fixture
def loose_module(tmp_path, monkeypatch):
    """A module that a worker could not import."""
    module = types.ModuleType("loose")
    module.__file__ = str(tmp_path / "loose.py")
    exec(compile("RATE = 2\ndef scaled(x): return RATE * x", module.__file__, "exec"), vars(module))
    monkeypatch.setitem(sys.modules, "loose", module)
    return module


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, 2.5, None], "b": (b"", "text")},
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
        np.arange(6.0)[::2],
        np.zeros((0, 3)),
        np.array(True),
        np.arange(3, dtype=">i4"),
        np.array([None, "a"]),
        np.ones(10_000),
        [np.float32(0.1), np.int32(3), np.bool_(True), np.uint8(7)],
    ],
)
def test_values_keep_their_type_dtype_and_shape(value):
    assert_same(copy_of(value), value)


def test_a_small_array_can_be_written_to_and_stays_one_object():
    array = np.zeros(3)
    first, second = copy_of([array, array])
    first[0] = 1
    assert second is first and not array.any()


def test_code_that_can_be_imported_goes_by_name_and_other_code_by_value(loose_module):
    assert copy_of(assert_same) is assert_same
    assert not modules.is_importable(loose_module)
    data = pickling.dumps(loose_module.scaled)
    loose_module.RATE = 100
    scaled = pickling.loads(data)
    assert scaled(3) == 6 and scaled.__code__.co_filename == loose_module.__file__


class OwnDict(dict):
    def __init__(self, **values):
        super().__init__(**values)
        self.__dict__ = self


class Forwarding:
    def __init__(self, **values):
        self.values = values

    def __getattr__(self, name):
        return self.values[name]


class SlottedForwarding:
    __slots__ = ("__inner",)

    def __init__(self, inner):
        self.__inner = inner

    def __getattr__(self, name):
        return self.__inner[name]


class ForwardingList(list):
    def __getattr__(self, name):
        return [item[name] for item in self]


class ForwardingFile(io.FileIO):
    def __getattr__(self, name):
        raise AttributeError(name)


def test_an_object_that_answers_for_every_attribute_keeps_its_slots_and_items():
    assert copy_of(SlottedForwarding({"rate": 1})).rate == 1
    assert copy_of(ForwardingList([{"rate": 1}, {"rate": 2}])).rate == [1, 2]


def test_such_an_object_is_refused_if_it_has_state_that_python_cannot_see():
    with ForwardingFile(__file__) as file, pytest.raises(pickle.PicklingError):
        copy_of(file)


def test_dotted_configs_work_afterwards():
    config = copy_of(OwnDict(rate=1))
    config.rate = 2
    assert config == {"rate": 2} and copy_of(Forwarding(rate=1)).rate == 1


class Holder:
    def __init__(self):
        self.calls = []
        self.parts = {"guard": threading.Lock()}


def closure_over(holder):
    return lambda: holder


@pytest.mark.parametrize(
    ("value", "trail"),
    [
        (threading.Lock(), "it is a lock"),
        ([1, threading.Lock()], "item 1 is a lock"),
        ([Forwarding(guard=threading.Lock())], "item 0 -> the attribute 'values' -> the key 'guard' is a lock"),
        ([SlottedForwarding(threading.Lock())], "item 0 -> the attribute '_SlottedForwarding__inner' is a lock"),
        (closure_over(Holder()), "the variable 'holder' -> the attribute 'parts' -> the key 'guard' is a lock"),
        (functools.partial(print, file=threading.Lock()), "the argument 'file' is a lock"),
        (lambda guard=threading.Lock(): guard, "the default of 'guard' is a lock"),  # noqa: B008
    ],
)
def test_the_error_leads_to_the_part_at_fault(value, trail):
    with pytest.raises(pickle.PicklingError, match=f"^the factory cannot be pickled: {trail}"):
        pickling.dumps(value, "the factory")


def test_pack_keeps_a_problem_until_it_is_checked():
    packed = pickling.pack(Holder(), "the policy", Sharing(local=True))
    with pytest.raises(pickle.PicklingError, match=r"the policy cannot be pickled.*Do this\.$"):
        packed.check("Do this.")


def test_pack_lists_the_instances_of_a_tracked_class_with_their_original_ids():
    inside = Forwarding()
    packed = pickling.pack({"env": inside}, "it", Sharing(local=True), track=Forwarding).check()
    value, [(original, instance)] = pickling.loads(packed.for_worker())
    assert original == id(inside) and instance is value["env"]


def test_what_is_always_copied_shares_only_its_unpicklable_parts():
    holder = Holder()
    packed = pickling.pack(holder, "the policy", Sharing(local=True))
    packed.always_copied = True
    packed.inherit()
    first, second = (pickling.loads(packed.for_worker()) for _ in range(2))
    first.calls.append(1)
    assert second.calls == holder.calls == [] and first.parts["guard"] is holder.parts["guard"]


def test_only_known_packages_are_imported_before_the_fork():
    import gymnasium

    factories = [functools.partial(gymnasium.make, "CartPole-v1"), pytest.approx]
    modules = preload.modules_for([pickling.pack(factories, "it", Sharing(local=True))], Reach(()))
    assert "gymnasium.envs.classic_control.cartpole" in modules
    assert not [name for name in modules if "pytest" in name]


def test_the_cause_of_a_refusal_shows_the_users_line():
    class Stubborn:
        def __reduce__(self):
            raise ValueError("not today")

    packed = pickling.pack([Stubborn()], "the factory", Sharing(local=True))
    with pytest.raises(pickle.PicklingError, match="not today") as caught:
        packed.check()
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "__reduce__"
