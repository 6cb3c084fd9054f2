"""What is stored once, what stays connected, and what is refused. No process is started."""

import mmap
import multiprocessing
import pickle

import numpy as np
import pytest
from marks import linux_only

from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.sharing import LARGE, InheritOnly, Sharing, TooLarge


def pack(value, local=True, **rules):
    return pickling.pack(value, "it", Sharing(local, **rules))


def load(packed):
    return pickle.loads(packed.check().for_worker())


@linux_only
def test_slices_of_a_large_array_share_one_stored_copy_and_each_load_is_private():
    prices = np.arange(LARGE, dtype=np.float64)
    packed = pack([prices, prices[::2], prices[::-1]])
    assert len(packed.data) < 2000 and len(set(packed.sharing.stored)) == 1
    whole, even, backwards = load(packed)
    assert np.array_equal(even, prices[::2]) and np.array_equal(backwards, prices[::-1])
    whole[0] = -1
    assert load(packed)[0][0] == prices[0] == 0


@linux_only
def test_a_stored_copy_is_used_again_only_while_the_array_is_unchanged():
    prices = np.zeros(LARGE)
    first = pack(prices).check()
    assert pack(prices).sharing.stored == first.sharing.stored
    prices[-1] = 1
    assert load(pack(prices))[-1] == 1 and load(first)[-1] == 0


def test_for_other_machines_a_large_array_is_in_the_pickle():
    assert len(pack(np.zeros(LARGE), local=False).data) > 8 * LARGE


def test_a_memory_map_stays_connected_here_and_is_refused_elsewhere(tmp_path):
    table = np.memmap(tmp_path / "table", np.int32, "w+", shape=(3, 2))
    load(pack(table[1]))[:] = 7
    assert table.tolist() == [[0, 0], [7, 7], [0, 0]]
    assert isinstance(pack(table, local=False).problem, InheritOnly)


@linux_only
@pytest.mark.parametrize(
    "make",
    [
        lambda context: context.Lock(),
        lambda context: context.RawArray("d", 2),
        lambda context: np.frombuffer(context.RawArray("d", 2))[1:],
        lambda context: memoryview(mmap.mmap(-1, 8)),
    ],
)
def test_what_a_copy_would_disconnect_can_only_be_inherited(make):
    assert isinstance(pack([make(multiprocessing.get_context("fork"))]).problem, InheritOnly)


def test_an_array_over_private_bytes_is_copied():
    assert load(pack(np.frombuffer(bytearray(16)))).tolist() == [0, 0]


def test_an_object_that_workers_have_is_only_referred_to():
    table = np.zeros(1000)
    packed = pack([table], inherited={id(table)})
    assert len(packed.data) < 500
    with pytest.raises(pickle.UnpicklingError, match="snapshot"):
        load(packed)


@pytest.mark.parametrize("value", [np.zeros(1000), [bytes(5000), print]])
def test_a_size_limit_holds(value):
    assert isinstance(pack(value, max_size=4000).problem, TooLarge)
    assert pack(value, max_size=40_000).problem is None
