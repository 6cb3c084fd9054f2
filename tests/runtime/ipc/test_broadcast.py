"""The broadcast's two ends in one process, so that a test can put the writer's steps between the reader's."""

import contextlib
import os
import sys

import pytest

from envherd._runtime import system
from envherd._runtime.ipc import broadcast, memory

needs_files = pytest.mark.skipif(not system.SharedFile.room(), reason="workers cannot open the caller's files")


@pytest.fixture
def allocator(monkeypatch):
    allocator = memory.Allocator()
    monkeypatch.setattr(memory, "_inherited", allocator.file)
    with contextlib.closing(allocator.file):
        yield allocator


@pytest.fixture
def writer(allocator):
    return broadcast.BroadcastWriter(allocator)


@pytest.fixture
def reader(writer):
    return broadcast.BroadcastReader()


@pytest.fixture(params=["blocks", pytest.param("files", marks=needs_files)])
def either_storage(request, monkeypatch):
    if request.param == "files":
        monkeypatch.setattr(broadcast, "LARGE", 1)


def test_a_version_lives_while_it_is_kept(writer, reader, either_storage):
    for version in range(1, 10):
        assert writer.write([b"v", b"%d" % version], keep=[2, version - 1]) == reader.version == version
    for read in (reader.read_version, writer.read):
        assert [bytes(read(version)) for version in (2, 8, 9)] == [b"v2", b"v8", b"v9"]
        for dropped in (1, 7):
            with pytest.raises(broadcast.VersionGone, match=f"version {dropped} "):
                read(dropped)


def test_what_a_reader_holds_is_its_own_for_good(writer, reader, either_storage):
    writer.write([b"first"])
    changed = reader.read_version(1)
    untouched = reader.read_version(1)
    changed[:1] = b"F"
    assert bytes(reader.read_version(1)) == b"first"
    for _ in range(5):
        writer.write([b"later"])
    assert (bytes(changed), bytes(untouched)) == (b"First", b"first")


def test_more_versions_than_fit_a_page_of_the_catalogue(writer, reader):
    for version in range(1, 401):
        writer.write([b"%d" % version], keep=range(version))
    assert [int(reader.read_version(version)) for version in (1, 200, 400)] == [1, 200, 400]


def test_blocks_are_used_again_and_a_growing_value_wastes_little(writer, allocator):
    for size in range(1000, 1_000_000, 1000):
        writer.write([bytes(size)])
    assert allocator.allocate(1)[0].offset < 10_000_000


def test_a_reader_that_is_overtaken_in_mid_copy_starts_again(writer, reader, monkeypatch):
    def overtaken(view):
        if view != b"11111111":  # the catalogue
            return bytearray(view)
        first_half = bytearray(view[:4])
        writer.write([b"22222222"], version=5)
        writer.write([b"33333333"], version=7)
        return first_half + view[4:]

    writer.write([b"1111", b"1111"])
    monkeypatch.setattr(broadcast, "bytearray", overtaken, raising=False)
    assert reader.read() == (7, b"33333333")
    assert writer.write([b""]) == reader.version == 8


@needs_files
@pytest.mark.parametrize("writes", [1, 2], ids=["the name leads nowhere", "the name has come again"])
def test_a_reader_whose_file_is_closed_before_it_opens_it_starts_again(writer, reader, monkeypatch, writes):
    open_file = system.SharedFile.open
    to_write = [b"2222", b"3333"][:writes]

    def late(*arguments):
        while to_write:
            writer.write([to_write.pop(0)])
        return open_file(*arguments)

    monkeypatch.setattr(broadcast, "LARGE", 1)
    writer.write([b"1111"])
    monkeypatch.setattr(system.SharedFile, "open", late)
    version, data = reader.read()
    assert (version, bytes(data)) == (1 + writes, b"%d" % (1 + writes) * 4)


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors")
def test_dropped_files_are_closed(writer, reader, monkeypatch):
    monkeypatch.setattr(broadcast, "LARGE", 1)
    counts = []
    for _ in range(20):
        writer.write([b"weights"])
        reader.read()
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] <= counts[3]
