"""What the caller decides from a program's code. No worker is started."""

import importlib
import sys
import textwrap

import pytest

from envherd._program.evidence.verdicts import Evidence
from envherd._program.reach import Reach
from envherd._program.rules import CARRY, LEAVE, rule_for_whole

LIBRARY = """
import os
{setting} = 1
TASKS = []
LOGS = f"logs/{{os.getpid()}}"
{handle} = None

def set_level(level):
    global {setting}
    {setting} = level

def register(task):
    TASKS.append(task)

def descriptor():
    global {handle}
    if {handle} is None:
        {handle} = os.dup(0)
        os.close({handle})
    return {handle}
"""


@pytest.fixture
def decide(tmp_path, monkeypatch):
    """Imports a program that uses the module `library`. Returns a function that gives the rule for one of its names."""
    names = ("library", "plugin", "program")

    def run(program, installed=(), plugin="", setting="LEVEL", handle="_descriptor"):
        texts = LIBRARY.format(setting=setting, handle=handle), plugin, "import library\n" + textwrap.dedent(program)
        for name, text in zip(names, texts, strict=True):
            (tmp_path / f"{name}.py").write_text(text)
        about = tmp_path / "library-1.0.dist-info"
        about.mkdir()
        (about / "RECORD").write_text("".join(f"{name}.py,,\n" for name in installed))
        monkeypatch.syspath_prepend(tmp_path)
        importlib.import_module("program")
        modules = {name: module for name, module in sys.modules.items() if name in names}
        order = {name: place for place, name in enumerate(modules)}
        rules = Evidence(Reach([modules["library"]]), modules, order).rules_of("library")
        return lambda name: rule_for_whole(rules, (name,), LEAVE if "library" in installed else CARRY)

    yield run
    for name in names:
        sys.modules.pop(name, None)


def test_nothing_of_an_installed_package_is_carried_without_evidence(decide):
    rule = decide("print(library.LEVEL)", installed=["library"])
    assert not any(rule(name).carry for name in ("LEVEL", "TASKS", "LOGS", "_descriptor"))


@pytest.mark.parametrize("line", ["library.LEVEL = 2", "library.set_level(2)", "setattr(library, 'LEVEL', 2)"])
def test_an_assignment_or_the_call_of_a_setter_is_evidence_for_that_name_alone(line, decide):
    rule = decide(line, installed=["library"])
    assert rule("LEVEL").carry
    assert not rule("TASKS").carry


@pytest.mark.parametrize("installed", [[], ["library"]])
def test_what_is_made_on_demand_or_from_the_pid_is_left_without_a_word(installed, decide):
    rule = decide("library.descriptor()", installed=installed)
    for name in "_descriptor", "LOGS":
        assert not rule(name).carry
        assert not rule(name).named


def test_the_spelling_of_a_name_decides_nothing(decide):
    rule = decide("library.set_level(2)\nlibrary.descriptor()", setting="_started_handle", handle="GRAVITY")
    assert rule("_started_handle").carry
    assert not rule("GRAVITY").carry


@pytest.mark.parametrize("installed", [[], ["library"], ["library", "plugin"]])
def test_what_a_plugin_registers_is_carried_and_known_to_be_its_work(installed, decide):
    rule = decide("import plugin", installed=installed, plugin="import library\nlibrary.register('push')")
    assert rule("TASKS").carry
    assert "plugin" in rule("TASKS").writers


def test_a_handle_that_a_plugin_asked_for_is_left(decide):
    rule = decide("import plugin", installed=["library", "plugin"], plugin="import library\nlibrary.descriptor()")
    assert not rule("_descriptor").carry
    assert not rule("_descriptor").named


def test_a_plugin_is_a_writer_even_if_its_value_was_overwritten(decide):
    rule = decide("import plugin\nlibrary.LEVEL = 3", plugin="import library\nlibrary.LEVEL = 2")
    assert "plugin" in rule("LEVEL").writers


def test_a_module_whose_name_is_computed_is_not_taken_for_those_that_python_loaded_first(decide):
    rule = decide("import sys\nsys.modules['LIBRARY'.lower()].LEVEL = 2", installed=["library"])
    assert rule("LEVEL").carry
    modules = {name: sys.modules[name] for name in ("encodings", "library", "program")}
    order = {name: place for place, name in enumerate(modules)}
    assert Evidence(Reach([]), modules, order).rules_of("encodings") == {}
