"""What an item may be made of."""

import collections
import warnings

import numpy as np
import psutil
import pytest
from marks import linux_only
from support import assert_same

from envherd import Actors

pytestmark = pytest.mark.by_value


def arrays():
    grid = np.arange(60_000, dtype=np.float32).reshape(200, 300)
    records = np.zeros(5000, [("reward", "f4"), ("action", "i8", 2)])
    records["reward"] = np.arange(5000)
    return {
        "dtypes": [np.arange(6).astype(code) for code in "?bBhHiIlLqQefdgFD"],
        "layouts": [grid, grid.T, grid[::2, ::-3], grid[:3, :4], grid[:3, :4].T, np.broadcast_to(grid[0], (99, 300))],
        "read-only": [np.frombuffer(bytes(8)), np.frombuffer(bytes(80_000)), np.frombuffer(bytes(8), ">i4")],
        "odd sizes": [np.ones(40_001, np.uint8), np.ones(90_001), np.array(3), np.zeros((0, 4))],
        "others": [records, np.array(["a", "bc"]), np.array([{"a": 1}, None]), np.arange(3).astype("M8[s]")],
        "scalars": (np.float32(0.1), np.int64(-3), np.bool_(True), np.float16(2), b"x" * 200_000, "text", None),
    }


def test_arrays_arrive_equal_writable_and_aligned():
    with Actors(lambda actor: actor.send((arrays(), actor.weights())), 1, weights=arrays()) as actors:
        [message] = actors
    for copy in message.data:
        assert_same(copy, arrays())
        for array in (item for items in copy.values() for item in items if isinstance(item, np.ndarray)):
            assert array.flags.writeable
            assert array.flags.aligned


def test_objects_keep_their_types_and_identities():
    def act(actor):
        shared = np.arange(3)
        cycle = [shared, shared, collections.deque([1]), np.ma.array([1, 2], mask=[0, 1]), lambda x: x + 1]
        cycle.append(cycle)
        actor.send(cycle)

    with Actors(act, 1) as actors:
        first, second, queue, masked, function, cycle = next(actors).data
    assert first is second is cycle[0]
    assert (queue, masked.tolist(), function(1)) == (collections.deque([1]), [1, None], 2)


def tensors():
    import torch

    grid = torch.arange(60_000.0).reshape(200, 300)
    names = "bool uint8 int8 int16 int32 int64 uint16 float16 bfloat16 float64 complex64 float8_e4m3fn"
    made = [each.to(getattr(torch, name)) for name in names.split() for each in (grid[:2, :3], grid, grid[0, 1])]
    leaf = torch.ones(3, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [
            *made,
            *(each.T for each in made if each.dim() == 2),
            *(each[0, ::2] for each in made if each.dim() == 2),
            *(each[:0] for each in made if each.dim() == 2),
            grid[0].expand(50, 300),
            grid.bfloat16()[:1, 5],
            torch.tensor([1 + 2j]).conj(),
            torch.tensor([1 + 2j]).conj().imag,
            torch.eye(3).to_sparse(),
            leaf,
            leaf * 2,
            leaf.bfloat16(),
            torch.ones(0, requires_grad=True),
            torch.nn.Parameter(grid),
            torch.nn.Parameter(grid.bfloat16()),
        ]


def test_tensors_of_every_kind():
    torch = pytest.importorskip("torch")
    with Actors(lambda actor: actor.send(tensors()), 1, weights=torch.zeros(1)) as actors:
        [message] = actors
    for ours, theirs in zip(message.data, tensors(), strict=True):
        assert (type(ours), ours.layout, ours.grad_fn) == (type(theirs), theirs.layout, None)
        assert ours.requires_grad == (theirs.requires_grad and theirs.is_leaf)
        # Some releases of torch make NaN of what is too large for a float8.
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_an_item_has_its_gradients_and_weights_have_none():
    torch = pytest.importorskip("torch")

    def act(actor):
        network = actor.weights()
        had_none = network.weight.grad is None
        scale = torch.ones(1, requires_grad=True)
        (network(torch.tensor([2.0, 3.0])) + 5 * scale).backward()
        actor.send((had_none, network, torch.zeros(1), scale))

    network = torch.nn.Linear(2, 1)
    network(torch.ones(2)).backward()
    with Actors(act, 1, weights=network) as actors:
        had_none, theirs, _, scale = actors.recv().data
    assert had_none and theirs.weight.grad.tolist() == [[2, 3]] and scale.grad.tolist() == [5]


def test_cuda_tensors_arrive_on_the_cpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    def act(actor):
        ones = actor.weights().cuda()
        actor.send(
            [ones, ones.bfloat16(), ones.to_sparse(), torch.nn.Parameter(ones), ones.clone().requires_grad_() * 1]
        )
        actor.send(actor.weights())

    with Actors(act, 1, weights=torch.ones(3, device="cuda")) as actors:
        items, weights = (message.data for message in actors)
    assert [(item.device.type, item.to_dense().tolist()) for item in (*items, weights)] == [("cpu", [1, 1, 1])] * 6


def test_a_state_dict_works_as_it_is_and_torch_is_seeded():
    torch = pytest.importorskip("torch")

    def model():
        return torch.nn.Sequential(torch.nn.Linear(200, 100), torch.nn.BatchNorm1d(100)).eval()

    def act(actor):
        own = model()
        own.load_state_dict(actor.weights())
        actor.send((own(torch.ones(1, 200)), actor.weights()._metadata, torch.initial_seed() == actor.seed))

    ours = model()
    with Actors(act, 1, weights=ours.state_dict(), seed=0) as actors:
        result, metadata, seeded = next(actors).data
    torch.testing.assert_close(result, ours(torch.ones(1, 200)))
    assert (metadata, seeded) == (ours.state_dict()._metadata, True)


@linux_only
def test_tensors_outlive_their_actor_and_hold_no_descriptors():
    torch = pytest.importorskip("torch")

    def act(actor):
        actor.send([torch.full((6, 8), number) for number in range(5000)])

    before = psutil.Process().num_fds()
    with Actors(act, 1) as actors:
        [message] = actors
    assert psutil.Process().num_fds() <= before
    assert [int(tensor[5, 7]) for tensor in message.data] == list(range(5000))


def test_actors_without_tensors_import_no_torch(run):
    done = run("""
        import sys, numpy, envherd

        with envherd.Actors(lambda actor: actor.send(("torch" in sys.modules, numpy.ones(2))), 1) as actors:
            print(next(actors).data[0], "torch" in sys.modules)
    """)
    assert done.stdout == "False False\n"


@linux_only
def test_large_weights_exist_once_and_are_still_each_actors_own():
    def weights(value):
        return [np.full(1 << 20, value, np.float32) for _ in range(10)]  # 40 MB

    def act(actor):
        before = psutil.Process().memory_info()
        first = actor.weights()
        total = sum(float(layer.sum()) for layer in first)
        after = psutil.Process().memory_info()
        first[0][0] = -actor.index
        actor.send((total, (after.rss - after.shared) - (before.rss - before.shared)))
        while actor.weights(wait=True)[0][0] != 4:
            pass
        actor.send((first[0][0], first[0][1], first[-1][-1]))

    with Actors(act, 2, weights=weights(1)) as actors:
        for total, private_growth in (message.data for message in actors.gather()):
            assert total == 10 << 20
            assert private_growth < 10e6
        for value in (2, 3, 4):
            actors.publish(weights(value))
        assert [message.data for message in actors.gather()] == [(0, 1, 1), (-1, 1, 1)]
