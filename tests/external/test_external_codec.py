"""The bytes between two Pythons: what is sent arrives as it was, and nothing else is taken."""

import collections
import mmap
import pickle
import random
import struct
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

from envherd._external.far import frames, values
from envherd._external.far.codec import MAX_DEPTH, Decoder, Encoder, Unsendable
from envherd._external.far.frames import Damaged

DTYPES = ["?", "u1", "<i2", ">i4", "u8", "f2", "f4", ">f8", "c8", "S3", "U2", "M8[ms]", "m8[s]"]
DTYPES += [[("a", "i2"), ("b", "f4", (2,)), ("c", [("d", "U1")])]]
ATOMS = [None, True, False, 0, -1, 2**63, -(2**200), 0.5, -0.0, float("inf"), 1j, "", "é\ud800", b"\0", np.str_("")]
SPACES = [
    spaces.Box(0, 255, (2, 3), np.uint8),
    spaces.Box(-np.inf, 4, (2,), np.int32),
    spaces.Box(0, 1, ()),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3]], np.int8, start=[[1, 0]]),
    spaces.MultiBinary([2, 2]),
    spaces.Text(5, min_length=2, charset="cab"),
    spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Tuple([spaces.MultiBinary(3)]))]),
    spaces.Sequence(spaces.Discrete(2), stack=True),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)]),
]


def generated(rng, depth=4):
    choice = rng.randrange(9 if depth else 4)
    if choice < 2:
        return rng.choice(ATOMS)
    if choice < 4:
        shape = rng.choice([(), (0,), (3,), (2, 3), (2, 0, 2), (100, 90)])
        array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(rng.choice(DTYPES))
        return rng.choice([array, array.T, array[()] if not shape else array[::2]])
    parts = [generated(rng, depth - 1) for _ in range(rng.randrange(4))]
    if choice < 6:
        return rng.choice([list, tuple, lambda parts: collections.deque(parts, 5)])(parts)
    if choice < 8:
        return rng.choice([dict, collections.OrderedDict])(zip(["z", 1, (None, b"k")], parts, strict=False))
    return rng.choice([{1}, frozenset("a"), np.fromiter(parts, object, len(parts))])


def exact(value):
    """Equal only for equal types, dtypes, orders and bits."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, exact(list(value.flat)) if value.dtype == "O" else value.tobytes()
    if isinstance(value, dict):
        return type(value), exact(list(value.items()))
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", None), list(map(exact, value))
    return type(value), repr(value)


def ends(shared=0):
    encoder = Encoder()
    decoder = Decoder(lambda: spaces)
    if shared:
        encoder.memory = decoder.memory = mmap.mmap(-1, shared)
    return encoder, decoder


@pytest.mark.parametrize("shared", [0, 1 << 16])
def test_generated_values_arrive_as_they_were(shared):
    encoder, decoder = ends(shared)
    rng = random.Random(shared)
    sent = [generated(rng) for _ in range(400)]
    arrived = [decoder.decode(encoder.encode(value)) for value in sent]  # so none may lie in the shared memory
    assert list(map(exact, arrived)) == list(map(exact, sent))


def test_a_large_array_leaves_the_message_and_can_be_written_to():
    encoder, decoder = ends(1 << 20)
    data = encoder.encode([np.ones((224, 224, 3), np.uint8), np.ones(2)])
    assert len(data) < 200
    assert all(array.flags.writeable and array.flags.owndata for array in decoder.decode(data))


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
def test_a_space_arrives_equal_and_samples_alike(space):
    encoder, decoder = ends()
    copy = decoder.decode(encoder.encode(space))
    assert copy == space
    space.seed(1)
    copy.seed(1)
    assert exact(decoder.decode(encoder.encode(space.sample()))) == exact(copy.sample())


@pytest.mark.filterwarnings("ignore")  # Gymnasium remarks on odd bounds
def test_damaged_bytes_are_refused_or_read_in_little_memory():
    encoder, decoder = ends(1 << 16)
    rng = random.Random(0)
    sound = [encoder.encode(value) for value in (*SPACES, *(generated(rng) for _ in range(150)))]
    sound = [data for data in sound if len(data) < 2000]
    refused = 0
    tracemalloc.start()
    try:
        for _ in range(6000):
            data = bytearray(rng.choice(sound))
            for _ in range(rng.randint(1, 3)):
                at = rng.randrange(len(data) + 1)
                piece = rng.choice([rng.randbytes(1), b"", b"\xff\xff\xff\x7f", rng.choice(sound)[:30]])
                data[at : at + rng.choice([0, len(piece) or 1])] = piece
            try:
                decoder.decode(bytes(data))
            except Damaged:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert 4000 < refused < 6000


def array_of(described, shape, content=b""):
    layout = Encoder().encode((described, shape))
    return b"a" + struct.pack("<I", len(layout)) + layout + content


@pytest.mark.parametrize(
    "data",
    [
        b"[\1\0\0\0" * 10_000 + b"N",
        b"[\xff\xff\xff\xff",
        b"s\xff\0\0\0short",
        b"NN",
        pickle.dumps(print),
        array_of("|O8", (1,), bytes(8)),
        array_of([8, [("a", "|O", 0)]], (1,), bytes(8)),
        array_of("|u1", (2**29,)),
        array_of("|u1", (2**40, 0)),
        array_of("|u1", (-1,)),
        array_of("|S0", (2**29,)),
        b"S" + Encoder().encode(("Space", {}, {})),
        b"S" + Encoder().encode(("Box", {"low": 0, "high": 1, "shape": (10**9,)}, {})),
    ],
    ids=lambda data: repr(data[:14]),
)
def test_what_no_sender_writes_is_refused(data):
    with pytest.raises(Damaged):
        ends()[1].decode(data)


def test_frames_are_found_however_the_stream_is_cut():
    rng = random.Random(0)
    bodies = [rng.randbytes(rng.randrange(60)) for _ in range(200)]
    stream = b"".join(frames.frame(number, body) for number, body in enumerate(bodies))
    data = bytearray()
    taken = []
    while stream:
        size = rng.randint(1, 90)
        data += stream[:size]
        stream = stream[size:]
        while found := frames.take_frame(data):
            taken.append(found)
    assert taken == list(enumerate(bodies))


def test_a_frame_with_any_wrong_bit_is_refused_without_waiting_for_more():
    sound = frames.frame(1, b"body")
    for bit in range(8 * len(sound)):
        data = (int.from_bytes(sound, "little") ^ 1 << bit).to_bytes(len(sound), "little")
        with pytest.raises(Damaged):
            frames.take_frame(bytearray(data))


def test_a_frame_that_is_too_large_is_refused_by_its_header(monkeypatch):
    header = frames.frame(1, bytes(101))[:24]
    monkeypatch.setattr(frames, "MAX_BYTES", 100)
    with pytest.raises(Damaged, match="claims 101 bytes"):
        frames.take_frame(bytearray(header))


def test_an_info_always_arrives_with_notes_for_what_cannot():
    circle = []
    circle += [circle, circle]
    deep = []
    for _ in range(2 * MAX_DEPTH):
        deep = [deep]
    masked = np.ma.array([1], mask=[True])
    info = {"n": 1, "in": [2, object()], "circle": circle, "deep": deep, "masked": masked}
    info["counts"] = collections.Counter("aa")
    encoder, decoder = ends()
    with pytest.raises(Unsendable):
        encoder.encode(info)
    _, (arrived,) = decoder.decode(encoder.encode((True, (values.with_notes(info),))))
    assert (arrived["n"], arrived["counts"]) == (1, {"a": 2})
    assert arrived["in"] == [2, "<not sent: it is of type object>"]
    assert "holds itself" in arrived["circle"][0]
    assert "nested more than" in str(arrived["deep"])
    assert "MaskedArray" in arrived["masked"]
