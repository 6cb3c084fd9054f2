import gc
import shutil
import signal
import subprocess
import sys
import textwrap

import cloudpickle
import psutil
import pytest
from support import wait_until_gone

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore Ctrl-C


_test_modules = {}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports make many objects, and little garbage
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_finish(session):
    """Pytest has now imported every test file of this run, and every library that any of them uses."""
    _test_modules.update((name, sys.modules.pop(name)) for name in list(sys.modules) if name.startswith("test_"))
    gc.freeze()  # or each collection of garbage would go through millions of objects


@pytest.fixture(autouse=True, scope="module")
def one_test_file_is_the_program(request):
    """Each group of workers is given the settings of all the user's modules, which is slow in a run of many files."""
    own = request.module.__name__
    imported = {getattr(each, "__module__", None) for each in vars(request.module).values() if callable(each)}
    shown = {name: module for name, module in _test_modules.items() if name == own or name in imported}
    sys.modules.update(shown)
    is_by_value = request.node.get_closest_marker("by_value") is not None
    if is_by_value:
        cloudpickle.register_pickle_by_value(request.module)
    yield
    if is_by_value:
        cloudpickle.unregister_pickle_by_value(request.module)
    for name in shown:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def no_process_is_left():
    """Fails any test after which a process that it started is still there."""
    before = set(psutil.Process().children(recursive=True))
    yield
    if set(psutil.Process().children(recursive=True)) - before:
        gc.collect()
    left = set(psutil.Process().children(recursive=True)) - before
    wait_until_gone([process.pid for process in left], seconds=5)


@pytest.fixture
def script(tmp_path):
    """Writes a program into the test's folder and returns its path."""

    def write(source, name="program.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source), encoding="utf-8")
        return path

    return write


@pytest.fixture
def run_file(request, tmp_path):
    """As `run`, for a file in the folder `programs` beside the test. It is copied, so that it is the user's script."""

    def run_program(name, *arguments, launcher=(), code=0, timeout=100, **popen):
        path = shutil.copy(request.path.parent / "programs" / name, tmp_path)
        command = [sys.executable, *launcher, str(path), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=timeout, **popen)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run_program


@pytest.fixture
def run(script, tmp_path):
    """Runs a program in a new interpreter, checks its exit code, and returns the finished process."""

    def run_program(source, *arguments, code=0, timeout=100, **popen):
        command = [sys.executable, str(script(source)), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=timeout, **popen)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run_program
