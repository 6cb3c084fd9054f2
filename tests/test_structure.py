"""The shape of the package: what it exports, and which way its imports point."""

import ast
import collections
import graphlib
import json
import re
from pathlib import Path

import pytest

import envherd

SOURCE = Path(__file__).parents[1] / "src" / "envherd"
# For each folder that has others in it: its parts, lowest first. A part may import from itself and from lower layers.
LAYERS = {
    "": [
        "errors _extras _pacing _program",
        "_runtime",
        "_env _jobs",
        "_vector _actors _async _external",
        "_episodes",
        "_pool _collector _suite",
        "__init__ _sb3 _pettingzoo _tianshou _unity",
        "sb3 pettingzoo tianshou unity",
        "_cli",
        "__main__",
    ],
    "_runtime": [
        "options",
        "system",
        "serialization",
        "ipc",
        "diagnostics",
        "worker",
        "snapshot",
        "inheriting",
        "backends",
        "supervision",
    ],
    "_runtime/worker": [
        "imports segments",
        "identity randomness registry processes logs",
        "inherit",
        "output debugger",
        "context",
        "serving",
    ],
    "_runtime/worker/inherit": [
        "nodes sources",
        "script",
        "settings",
        "libraries",
        "scope",
        "inspection",
        "applying",
    ],
    "_program": [
        "__init__ code installed program_thread rules",
        "walk",
        "modules accessors",
        "description reach traits",
        "checksums",
        "evidence",
    ],
    "_runtime/backends": ["interface", "local in_process", "ray", "choice"],
    "_runtime/system": [
        "interface interrupts signals memfd keyboard monitor omp_runtimes own_core",
        "streams inspection",
        "posix windows",
        "forks",
        "__init__",
        "limits command",
        "openmp",
    ],
    "_runtime/system/posix": ["linux", "descendants job_signals machine memory", "worker", "launching"],
    "_runtime/supervision": [
        "debugging handle inheritance",
        "limits notices requests stats",
        "supervisor",
        "group",
        "front_end thread",
    ],
    "_vector": [
        "buffers",
        "worker checks",
        "replay flavours",
        "service",
        "branching",
        "local_envs engine",
        "gym_env",
        "make",
    ],
    "_vector/worker": ["layers", "wrappers packing", "slot building", "runner totals", "endpoint", "sampling"],
    "_vector/engine": [
        "listeners placement",
        "transports",
        "history",
        "recovery calls branches",
        "features",
        "engine",
        "states front_end",
    ],
    "_external": ["far boot events failures interpreter", "connection", "env"],
    "_collector": [
        "__init__ infos plan seeds",
        "batch",
        "recording states",
        "policy",
        "rollout timing",
        "probe",
        "worker",
        "drivers",
        "collector",
    ],
    "_cli": [
        "finding target",
        "sandbox terminal",
        "rates",
        "policy",
        "bench check doctor replay top unity_learn",
        "app",
        "__init__",
    ],
}
MAX_FILES = 15
MAX_PARALLEL_ASSIGNMENTS = 60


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
        *("Actors", "AsyncEnvs", "Batch", "Collector", "Evaluator", "ExternalEnv", "Pool", "RemoteError"),
        "ResourceLimitError",
        *("VectorEnv", "WorkerCrashed", "WorkerError", "WorkerTimeout", "evaluate_policy", "make_vec", "worker_info"),
    ]
    modules = {path.stem for path in SOURCE.iterdir() if re.match(r"[a-z0-9]+(\.py)?$", path.name)}
    assert modules == {"errors", "pettingzoo", "sb3", "tianshou", "unity"}
    assert {name for name in dir(envherd) if not name.startswith("_")} - modules == set(envherd.__all__)


@pytest.mark.parametrize(
    ("module", "needs", "names"),
    [
        ("sb3", "stable_baselines3", "AgentVecEnv VecEnv"),
        ("pettingzoo", "pettingzoo", "ParallelVectorEnv Simultaneous TurnBased"),
        ("tianshou", "tianshou", "VectorEnv"),
        ("unity", "mlagents_envs", "UnityEnvs"),
    ],
)
def test_each_adapter_exports_its_names_or_says_what_to_install(module, needs, names, run):
    assert f"__all__ = {json.dumps(names.split())}" in (SOURCE / f"{module}.py").read_text(encoding="utf-8")
    done = run(f"import sys\nsys.modules[{needs!r}] = None\nimport envherd.{module}", code=1)
    assert f'pip install "envherd[{module}]"' in done.stderr


def import_graph():
    """The modules of ours that each one imports, wherever in the file. The public names are loaded on first use."""
    modules = {parts: path for path, parts in files()}

    def module_of(name):
        parts = tuple(name.split(".")[1:])
        candidates = (parts, (*parts, "__init__"), parts[:-1], (*parts[:-1], "__init__"))
        return next(each for each in candidates if each in modules)

    ours = {
        parts: [name for name in imports(path) if name.split(".")[0] == "envherd"] for parts, path in modules.items()
    }
    return {parts: set(map(module_of, names)) for parts, names in ours.items()}


def test_imports_point_down_in_every_folder():
    for module, imported in import_graph().items():
        for other in imported:
            depth = next(
                depth for depth, (ours, theirs) in enumerate(zip(module, other, strict=False)) if ours != theirs
            )
            folder = "/".join(module[:depth])
            if folder in LAYERS:
                rank = {part: rank for rank, layer in enumerate(LAYERS[folder]) for part in layer.split()}
                assert rank[other[depth]] < rank[module[depth]], f"{module} imports {other}"


def test_every_folder_is_small_and_has_an_order_if_it_holds_others():
    for init in SOURCE.rglob("__init__.py"):
        folder = "/".join(init.parent.relative_to(SOURCE).parts)
        assert len(list(init.parent.glob("*.py"))) <= MAX_FILES, folder
        assert folder in LAYERS or not list(init.parent.glob("*/__init__.py")), folder


def test_no_import_circle():
    graphlib.TopologicalSorter(import_graph()).prepare()


def test_only_the_runtime_touches_processes_and_only_its_system_part_the_platform():
    for path, parts in files():
        modules = {name.partition(".")[0] for name in imports(path)}
        # These two run other people's programs, and no worker: a Unity player, and `mpirun --version`.
        # The reader of programs must know `ctypes` when it sees it.
        exempt = ("_unity", "player"), ("_cli", "doctor", "mpi"), ("_program", "evidence", "known_calls")
        if parts[0] != "_runtime" and parts not in exempt:
            assert not modules & {"subprocess", "signal", "selectors", "ctypes", "resource"}, path
        if parts[:2] != ("_runtime", "system"):
            assert not re.search(r"sys\.platform *[=!]=|os\.name\b", path.read_text(encoding="utf-8")), path
        if parts[0] != "_cli":
            assert "typer" not in modules, path


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(set)
    for path, parts in files():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):  # each platform has its own form of some
                homes[node.name].add("/".join(parts).replace("/windows/", "/posix/"))
    shared = {name: found for name, found in homes.items() if len(found) > 1}
    assert shared == {"VectorEnv": {"_vector/gym_env", "tianshou"}}  # both are public


def test_few_lines_assign_several_values_at_once():
    """`a, b = x, y` hides which name gets which value. Keep it for a swap."""
    found = [
        f"{path.name}:{node.lineno}"
        for path, _ in files()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Assign)
        and isinstance(node.value, ast.Tuple)
        and any(isinstance(target, ast.Tuple) for target in node.targets)
    ]
    assert len(found) <= MAX_PARALLEL_ASSIGNMENTS, found


def test_only_the_engines_own_folder_uses_its_parts():
    """Front ends have the methods of `Engine`, `EngineFrontEnd` and `states`."""
    hidden = {"transport", "recovery", "placement", "group", "history", "listeners"}
    for path, parts in files():
        if parts[:2] == ("_vector", "engine"):
            continue
        for name in imports(path):
            if name.startswith("envherd._vector.engine."):
                assert name.split(".")[3] in ("engine", "front_end", "states"), f"{path} imports {name}"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and (node.attr in hidden or node.attr.startswith("_")):
                assert not ast.unparse(node.value).endswith("engine"), f"{path} uses {ast.unparse(node)}"


def test_submit_and_collect_name_no_feature():
    tree = ast.parse((SOURCE / "_vector" / "engine" / "engine.py").read_text(encoding="utf-8"))
    methods = [node for node in ast.walk(tree) if getattr(node, "name", "") in ("submit", "collect")]
    used = {node.attr for method in methods for node in ast.walk(method) if isinstance(node, ast.Attribute)}
    assert len(methods) == 2
    assert not re.search("history|recovery|log|memory|openmp|core|first_steps|options", " ".join(used))


def test_one_module_feeds_the_replay_log_and_one_paces_the_policy():
    def using(pattern):
        return ["/".join(parts) for path, parts in files() if re.search(pattern, path.read_text(encoding="utf-8"))]

    assert using(r"EpisodeLog\(") == ["_vector/engine/history"]
    assert using(r"PolicyTimes\(\)|\.pace\(") == ["_collector/drivers/first_ready", "_pacing", "_suite/evaluate"]
