"""The shape of the package: what it exports, and which way its imports point."""

import ast
import re
from pathlib import Path

import pytest

import envherd

SOURCE = Path(__file__).parents[1] / "src" / "envherd"
# A part may import from itself and from lower layers.
LAYERS = [
    {"errors", "_extras"},
    {"_runtime"},
    {"_vector", "_pool", "_actors"},
    {"__init__", "_unity"},
    {"sb3", "pettingzoo", "unity"},
    {"_cli"},
    {"__main__"},
]
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files():
    return [(path, path.relative_to(SOURCE).with_suffix("").parts) for path in sorted(SOURCE.rglob("*.py"))]


def test_the_public_names():
    assert sorted(envherd.__all__) == [
        *("Actors", "Evaluator", "Pool", "RemoteError", "ResourceLimitError", "VectorEnv"),
        *("WorkerCrashed", "WorkerError", "WorkerTimeout", "make_vec", "worker_info"),
    ]
    modules = {path.stem for path in SOURCE.iterdir() if re.match(r"[a-z0-9]+(\.py)?$", path.name)}
    assert modules == {"errors", "pettingzoo", "sb3", "unity"}
    assert {name for name in dir(envherd) if not name.startswith("_")} - modules == set(envherd.__all__)


@pytest.mark.parametrize(
    ("module", "needs", "name"),
    [
        ("sb3", "stable_baselines3", "VecEnv"),
        ("pettingzoo", "pettingzoo", "ParallelVectorEnv"),
        ("unity", "mlagents_envs", "UnityEnvs"),
    ],
)
def test_each_adapter_exports_one_name_or_says_what_to_install(module, needs, name, run):
    assert f'__all__ = ["{name}"]' in (SOURCE / f"{module}.py").read_text(encoding="utf-8")
    done = run(f"import sys\nsys.modules[{needs!r}] = None\nimport envherd.{module}", code=1)
    assert f'pip install "envherd[{module}]"' in done.stderr


def test_imports_point_one_way():
    for path, (part, *_) in files():
        for name in imports(path):
            if name.partition(".")[0] == "envherd":
                other = name.split(".")[1] if "." in name else "__init__"
                other = other if other in RANK else "__init__"
                assert other == part or RANK[other] < RANK[part], f"{path} imports {name}"


def test_only_the_runtime_touches_processes_and_only_its_system_part_the_platform():
    for path, parts in files():
        modules = {name.partition(".")[0] for name in imports(path)}
        # These two run other people's programs, and no worker: a Unity player, and `mpirun --version`.
        if parts[0] != "_runtime" and parts not in (("_unity", "player"), ("_cli", "doctor", "mpi")):
            assert not modules & {"subprocess", "signal", "selectors", "ctypes", "resource"}, path
        if parts[:2] != ("_runtime", "system"):
            assert not re.search(r"sys\.platform *[=!]=|os\.name\b", path.read_text(encoding="utf-8")), path
        if parts[0] != "_cli":
            assert "typer" not in modules, path
