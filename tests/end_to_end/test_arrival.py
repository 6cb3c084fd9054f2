"""What has not reached the workers brings a snapshot, or is named. What is no setting brings neither."""

import textwrap

import pytest
from generated_programs import Program
from marks import linux_only

PRELUDE = """
import logging, os, sys, threading, warnings
import gymnasium as gym, numpy as np, envherd
sys.path.append("site")
warnings.simplefilter("error", RuntimeWarning)
lines = []
handler = logging.Handler()
handler.emit = lambda record: lines.append(record.getMessage())
logging.getLogger("envherd").addHandler(handler)
logging.getLogger("envherd").setLevel("INFO")

class Probe(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(1)
    def __init__(self, look):
        self.look = look
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, 0.0, False, False, {"seen": repr(self.look())}

def in_workers(look, **options):
    lines.clear()
    with envherd.VectorEnv([lambda: Probe(look)] * 2, **options) as envs:
        envs.reset()
        return [eval(each) for each in envs.step([0, 0])[4]["seen"]]

def took_a_snapshot():
    return any("from a snapshot" in line for line in lines)

def refusal(look, **options):
    try:
        in_workers(look, **options)
    except Exception as error:
        return "\\n".join([str(error), *getattr(error, "__notes__", ())])
    raise AssertionError("it was not refused")
"""
# No reading of the script shows what `hide` sets.
SIM = """
import os, random
import numpy as np
GRAVITY = 9
LEVEL = int(os.environ.get("LEVEL", 1))
STARTED = os.getpid(), os.urandom(4)
numpy_noise, python_noise, fixed = np.random.default_rng(), random.Random(), np.random.default_rng(0)
def hide(**values):
    exec("globals().update(values)", globals(), {"values": values})
"""


high_addresses = pytest.mark.skipif(id(object()) < 1 << 32, reason="under Wine an id is as small as a setting")


@pytest.fixture
def program(run, tmp_path):
    """Runs a script beside installed modules, of which `sim` is one."""

    def run_program(source, **modules):
        modules = {"sim": SIM, **{name: textwrap.dedent(text) for name, text in modules.items()}}
        Program("", modules, list(modules)).write(tmp_path)
        return run(PRELUDE + textwrap.dedent(source))

    return run_program


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setenv("ENVHERD_PORTABLE", "1")


def test_what_each_process_has_for_itself_and_what_no_code_reads_change_nothing(program):
    program("""
        import sim
        sim.hide(GRAVITY=2)
        first, second = in_workers(lambda: (sim.STARTED, sim.LEVEL, sim.python_noise.random()), env_vars={"LEVEL": 4})
        assert first[0] != second[0] and first[1] == 4 and not took_a_snapshot()
    """)


@linux_only
def test_in_the_snapshot_unseeded_generators_differ_and_variables_are_set(program):
    program("""
        import sim
        sim.hide(GRAVITY=2)
        draw = lambda: [each.random() for each in (sim.numpy_noise, sim.python_noise, sim.fixed)]
        first, second = in_workers(lambda: (sim.GRAVITY, os.environ["ROLE"], *draw()), env_vars={"ROLE": "env"})
        assert first[:2] == (2, "env") and "sim.GRAVITY is 2 in your program, but 9" in lines[0]
        assert [a == b for a, b in zip(first[2:], second[2:])] == [False, False, True]
    """)


@linux_only
def test_a_snapshot_that_would_undo_a_variable_is_not_taken(program):
    program("""
        import sim
        sim.hide(GRAVITY=2)
        text = refusal(lambda: (sim.GRAVITY, sim.LEVEL), env_vars={"LEVEL": 4})
        assert "sim.GRAVITY is 2" in text and "sim.LEVEL would then not follow env_vars" in text, text
    """)


@pytest.mark.slow
def test_the_error_gives_two_ways_on_and_both_work(program, portable):
    program("""
        import sim
        sim.hide(GRAVITY=2)
        look = lambda: sim.GRAVITY
        text = refusal(look)
        assert "initializer=" in text and "per_process=['sim.GRAVITY']" in text, text
        assert in_workers(look, per_process=["sim.GRAVITY"]) == [9, 9]
        assert in_workers(look, initializer=lambda: sim.hide(GRAVITY=2)) == [2, 2]
    """)


BUILD_THAT_FAILS = """
    import sim
    sim.hide(JOINTS=3)
    make = lambda: Probe(sim.JOINTS)
"""


@linux_only
def test_a_build_that_fails_for_want_of_a_setting_is_tried_from_a_snapshot(program):
    program(BUILD_THAT_FAILS + "    with envherd.VectorEnv([make]) as envs: assert envs.get_attr('look') == (3,)")


def test_without_a_snapshot_the_error_of_such_a_build_names_the_setting(program, portable):
    done = program(
        BUILD_THAT_FAILS + "    try: envherd.VectorEnv([make])\n    except AttributeError as e: print(*e.__notes__)"
    )
    assert "sim.JOINTS is 3 in your program, but not set in its workers" in done.stdout


@pytest.mark.slow
def test_an_order_that_came_from_a_set_is_no_setting_but_a_reversal_is(program, monkeypatch):
    monkeypatch.setenv("ENVHERD_PORTABLE", "1")
    program(
        """
        import words
        look = lambda: (len(words.NAMES), len(words.PAIRS), len(words.KINDS), words.LEVELS[0])
        assert in_workers(look) == [(40, 40, 30, 1)] * 2
        exec("words.LEVELS.reverse()")
        assert "words.LEVELS[0] is 3 in your program" in refusal(look)
        """,
        words="""
        NAMES = tuple("visit_" + name for name in {"x" * size for size in range(40)})
        PAIRS = [(name, len(name)) for name in set(NAMES)]
        KINDS = [kind.__name__ for kind in {type(f"Kind{number}", (), {}) for number in range(30)}]
        LEVELS = [1, 2, 3]
        """,
    )


def test_what_a_loop_over_a_set_has_left_is_no_setting(program, portable, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    # Among so many, some come out alike in the worker and in the control, and otherwise in the program.
    loops = "\n".join(f"SET{n} = {{'a{n}', 'b{n}'}}\nfor last{n} in SET{n}: pass" for n in range(80))
    program(
        """
        import loops
        WORDS = [f"last{n}" for n in range(80)]
        assert in_workers(lambda: loops.read() + len(WORDS)) == [81, 81]
        """,
        loops=f"{loops}\ndef read(): return 1",
    )


@linux_only
def test_a_switch_that_a_context_manager_saves_and_sets_is_no_flag_for_work_done(program):
    program(
        """
        import algebra
        algebra.hide()
        seen = in_workers(algebra.read)
        assert seen == [False, False] and took_a_snapshot(), seen
        """,
        algebra="""
        import contextlib, types
        options = types.SimpleNamespace(distribute=True)
        @contextlib.contextmanager
        def distributing(value):
            old = options.distribute
            options.distribute = value
            yield
            options.distribute = old
        def read(): return options.distribute if options else distributing(True)
        def hide(): exec("options.distribute = False")
        """,
    )


def test_a_part_of_a_package_that_only_the_workers_load_gets_the_packages_settings(program, portable, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/part.py").write_text("from learn import get_level as level")
    program(
        """
        import facade, learn
        learn.hide()
        assert "learn.LEVEL is 2" in refusal(facade.read)
        """,
        facade="def read():\n    from learn.part import level\n    return level()",
        learn="""
        __path__ = ["parts"]
        LEVEL = 1
        def get_level(): return LEVEL
        def hide(): exec("global LEVEL; LEVEL = 2")
        """,
    )


@high_addresses
def test_a_cached_set_of_ids_and_what_rich_has_drawn_are_no_settings(program, portable):
    program(
        """
        import models
        from rich.console import Console
        models.read()
        assert in_workers(lambda: models.read() or Console().width) == [True, True]
        """,
        models="""
        import functools
        @functools.cache
        def known(): return frozenset({id(read)})
        def read(): return id(read) in known()
        """,
    )


@pytest.mark.parametrize("place", ["registry()['format']", "registry()['style'].format"])
def test_a_change_in_what_was_made_on_demand_is_named_beside_round_numbers_or_a_default(place, program, portable):
    done = program(
        f"""
        import units
        units.hide({place!r})
        warnings.simplefilter("always")
        in_workers(units.read)
        """,
        units="""
        _registry = None
        class Style: format = "long"
        def registry():
            global _registry
            _registry = _registry or {"tebi": 2**40, "tera": 10**12, "format": "long", "style": Style()}
            return _registry
        def read(): return registry()["format"], registry()["style"].format
        def hide(place): exec(f"{place} = 'short'")
        """,
    )
    assert "units._registry" in done.stderr


@pytest.mark.slow
@high_addresses
def test_a_table_by_ids_is_no_setting_but_a_change_in_it_is(program, portable):
    program(
        """
        import kinds
        assert in_workers(kinds.read) == ["whole", "whole"]
        kinds.hide()
        assert "kinds.NAMES[" in refusal(kinds.read)
        """,
        kinds="""
        class Whole: name = "whole"
        class Broken: name = "broken"
        NAMES = {id(Whole): Whole, id(Broken): Broken}
        def read(): return NAMES[id(Whole)].name
        def hide(): exec("NAMES[id(Whole)] = Broken")
        """,
    )


@pytest.mark.slow
def test_an_option_that_a_package_has_set_in_pandas_arrives(program, portable):
    pytest.importorskip("pandas")
    program(
        """
        import tables
        tables.hide()
        assert in_workers(tables.read) == [3, 3]
        """,
        tables="""
        import pandas
        def read(): return pandas.get_option("display.precision")
        def hide(): exec("pandas.set_option('display.precision', 3)")
        """,
    )


def test_an_item_that_the_env_only_reads_is_a_setting_beside_code_that_assigns_other_items(program, monkeypatch):
    monkeypatch.setenv("ENVHERD_PORTABLE", "1")
    program(
        """
        import arm
        exec("arm.TORQUES[2] = 5")
        assert "arm.TORQUES[2] is 5 in your program" in refusal(lambda: arm.push(2))
        """,
        arm="""
        TORQUES = [-1, 0, 1]
        def push(action):
            state = [0]
            state[0] = TORQUES[action]
            return state
        """,
    )


@linux_only
def test_what_is_registered_with_a_generic_function_arrives_and_so_does_csvs_limit(program):
    program(
        """
        import csv
        gym.spaces.utils.flatdim.register(gym.spaces.Discrete)(lambda space: 1)
        csv.field_size_limit(7)
        look = lambda: (gym.spaces.utils.flatdim(gym.spaces.Discrete(5)), csv.field_size_limit())
        assert in_workers(look) == [(1, 7)] * 2
        """
    )


@pytest.mark.parametrize("way", ["loader", "subclass"])
def test_a_module_that_loads_on_first_use_is_no_setting(way, program, monkeypatch):
    """pygame loads `surfarray` in the first way, and transformers its models in the second."""
    monkeypatch.setenv("ENVHERD_PORTABLE", "1")
    program(
        f"""
        import {way}
        assert {way}.drawing.width() == 3
        assert in_workers(lambda: {way}.drawing.width()) == [3, 3]
        """,
        drawing="def width():\n    return 3",
        loader="""
        import importlib.util, sys
        spec = importlib.util.find_spec("drawing")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        drawing = sys.modules["drawing"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(drawing)
        """,
        subclass="""
        import importlib, sys, types
        class Lazy(types.ModuleType):
            def __getattr__(self, name):
                if name != "drawing":
                    raise AttributeError(name)
                vars(self)[name] = types.SimpleNamespace(width=importlib.import_module(name).width)
                return self.drawing
        sys.modules[__name__].__class__ = Lazy
        """,
    )


@pytest.mark.slow
@linux_only
def test_a_module_under_another_name_and_patches_to_the_standard_library_arrive(program):
    program(
        """
        import socket, sim
        sys.modules["legacy"] = sim
        def look():
            import legacy
            return legacy.GRAVITY
        assert in_workers(look) == [9, 9] and took_a_snapshot()
        socket.gethostname = lambda: "rig"
        assert in_workers(lambda: socket.gethostname()) == ["rig"] * 2 and not took_a_snapshot(), lines
        os.cpu_count = lambda: 99
        assert in_workers(lambda: os.cpu_count()) == [99, 99]
        """,
        legacy="GRAVITY = 0",
    )


UNFINDABLE = """
    os.mkdir("gone")
    with open("gone/maze.py", "w") as file:
        file.write("import gymnasium.envs.classic_control as envs\\nclass Maze(envs.CartPoleEnv): pass")
    sys.path.append("gone")
    import maze
    sys.path.remove("gone")
    gym.register("Maze-v0", "maze:Maze")
    del maze
"""


def test_a_registered_env_that_workers_cannot_import_does_not_matter_to_another(program, portable):
    program(f"""{UNFINDABLE}
    envherd.make_vec("CartPole-v1", 1).close()
    with envherd.Pool(1) as pool:
        assert pool.submit(lambda: gym.make("CartPole-v1").spec.id).result() == "CartPole-v1"
    """)


@linux_only
def test_but_it_brings_a_snapshot_if_it_is_made(program):
    program(f"""{UNFINDABLE}
    envherd.VectorEnv([lambda: gym.make("maze-v0".capitalize())]).close()
    assert took_a_snapshot()
    """)


def test_an_import_that_only_the_comparison_makes_gives_no_warning(program, tmp_path):
    (tmp_path / "dated.py").write_text("import warnings\nwarnings.warn('dated', RuntimeWarning)\nLEVEL = 1")
    program("""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        __import__("dated")
    def seldom():
        import dated
        return dated.LEVEL
    assert in_workers(lambda: 0 if os.getpid() else seldom()) == [0, 0] and not took_a_snapshot()
    """)


def test_an_import_that_only_the_comparison_makes_prints_nothing_and_leaves_the_generators(program):
    done = program(
        """
        import random, facade
        def draws():
            random.seed(1), np.random.seed(1)
            return in_workers(lambda: random.random() if os.getpid() else facade.render())
        before = draws()
        facade.render()
        assert draws() == before
        """,
        facade="def render():\n    import screen\n    return screen.SIZE",
        screen="import random\nprint('hello')\nrandom.seed(0)\nSIZE = 1",
    )
    assert done.stdout == "hello\n"


LARGE = """
    import sys, types
    sys.modules.update({f"engine.{number}": types.ModuleType(f"engine.{number}") for number in range(30)})
    class Rule:
        cost = 0
    RULES = [Rule() for _ in range(3000)]
    def read(): return RULES[-1].cost
    def hide(count): exec("for rule in RULES[-count:]: rule.cost = 1", globals(), {"count": count})
"""


@pytest.mark.parametrize(
    ("count", "named"), [(1, "engine.RULES[2999].cost is 1"), (3000, "engine differs in too many")]
)
def test_a_large_package_that_only_another_uses_is_warned_of_and_stops_no_program(count, named, program, portable):
    done = program(
        f"""
        import facade
        facade.hide({count})
        warnings.simplefilter("always")
        in_workers(facade.read)
        """,
        facade="import engine\nhide = engine.hide\ndef read(): return engine.read()",
        engine=LARGE,
    )
    assert named in done.stderr


def test_what_another_packages_import_has_patched_is_no_setting(program, portable):
    program(
        """
        import sim
        __import__("pat" + "cher")
        assert in_workers(lambda: sim.GRAVITY) in ([9, 9], [5, 5])
        """,
        patcher="import sim\nsim.hide(GRAVITY=5)",
    )


ON_DEMAND = """
    import functools, random
    @functools.cache
    def split(name): return random.SystemRandom().random()
    @functools.cache
    def square(number): return number * number
"""


def test_beside_a_thread_a_value_made_on_demand_is_named_only_if_it_comes_out_different(program):
    program(
        """
        import data
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        data.split("train"), data.square(3)
        assert in_workers(lambda: data.square(3)) == [9, 9] and not took_a_snapshot()
        assert "data.split('train') was made on demand" in refusal(lambda: data.split("train"))
        """,
        data=ON_DEMAND,
    )


@linux_only
def test_a_snapshot_that_would_share_a_connection_is_not_taken(program):
    program(
        """
        import link, sim
        sim.hide(GRAVITY=2)
        text = refusal(lambda: (sim.GRAVITY, bool(link.ours)))
        assert "link.ours, a socket, is a live connection" in text, text
        """,
        link="import socket\nours, theirs = socket.socketpair()",
    )


def test_a_pool_refuses_only_the_task_that_needs_what_is_missing(program, portable):
    program("""
        import sim
        sim.hide(GRAVITY=2)
        def fall(): return sim.GRAVITY
        with envherd.Pool(1) as pool:
            assert pool.submit(abs, -1).result() == 1
            assert "sim.GRAVITY is 2" in str(pool.submit(fall).exception())
    """)


@pytest.mark.slow
@linux_only
def test_each_front_end_falls_back(program):
    program("""
        import asyncio, sim
        sim.hide(GRAVITY=2)
        def fall(*_): return sim.GRAVITY
        make = lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1", max_episode_steps=1), fall)
        with envherd.Pool(1) as pool:
            assert pool.submit(fall).result() == 2
        with envherd.Actors(lambda actor: actor.send(fall()), 1) as actors:
            assert next(actors).data == 2
        with envherd.Evaluator(make, lambda _: lambda _: 0, 1) as evaluator:
            assert evaluator.evaluate([0]).fitness == [2]
        with envherd.Collector([make], lambda _: lambda o: np.zeros(len(o), int), steps=1) as collector:
            assert collector.collect().rewards == [[2]]
        report = envherd.evaluate_policy(lambda o, _: np.zeros(len(o), int), {"a": make}, episodes=1, success=None)
        assert list(report.tasks["a"].returns) == [2]
        async def play():
            async with envherd.AsyncEnvs(make, 1) as envs, envs.acquire() as env:
                await env.reset()
                return (await env.step(0))[1]
        assert asyncio.run(play()) == 2
    """)


@linux_only
@pytest.mark.parametrize(
    ("setup", "named"),
    [
        ("served = concurrent.futures.ThreadPoolExecutor(1); served.submit(int)", "ThreadPoolExecutor"),
        ("served = queue.Queue(); threading.Thread(target=served.get, name='envherd', daemon=True).start()", "Queue"),
        ("from torch.utils.tensorboard import SummaryWriter; served = SummaryWriter('log')", "SummaryWriter"),
    ],
)
def test_an_object_that_a_thread_serves_is_refused_by_name(setup, named, program):
    if named == "SummaryWriter":
        pytest.importorskip("tensorboard")
    program(f"""
        import concurrent.futures, queue
        {setup}
        text = refusal(lambda: bool(served))
        assert "the global 'served', a {named}, is served by the thread" in text, text
    """)


@linux_only
def test_a_threads_name_does_not_switch_off_the_warning(program):
    program("""
        lock = threading.Lock()
        threading.Thread(target=threading.Event().wait, name="envherd_server", daemon=True).start()
        assert "other threads (envherd_server)" in refusal(lambda: lock.locked())
    """)


@pytest.mark.slow
@pytest.mark.parametrize("is_portable", [False, True])
def test_a_usual_training_script_with_a_writer_starts_clean_and_in_silence(is_portable, program, monkeypatch):
    pytest.importorskip("tensorboard")
    pytest.importorskip("stable_baselines3")
    if is_portable:
        monkeypatch.setenv("ENVHERD_PORTABLE", "1")
    program("""
        import envherd.sb3
        from stable_baselines3 import PPO
        from stable_baselines3.common.env_util import make_vec_env
        from torch.utils.tensorboard import SummaryWriter
        writer = SummaryWriter("runs")
        writer.add_text("settings", "none")
        def make_env(name):
            return lambda: gym.wrappers.RecordEpisodeStatistics(gym.make(name))
        PPO("MlpPolicy", make_vec_env("CartPole-v1"), n_steps=64, n_epochs=1, tensorboard_log="runs").learn(64)
        with envherd.VectorEnv([make_env("CartPole-v1")]) as envs:
            envs.reset(), envs.step([0])
        with make_vec_env("CartPole-v1", 1, vec_env_cls=envherd.sb3.VecEnv) as envs:
            envs.reset(), envs.step([0])
        assert not [line for line in lines if "snapshot" in line or "started clean" in line], lines
    """)
