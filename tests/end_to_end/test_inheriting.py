"""What a program sets up before it makes its workers reaches them, or it is told."""

import sys
import textwrap

import pytest
from marks import linux_only

PRELUDE = """
import os, sys, warnings
import gymnasium as gym, numpy as np, envherd
warnings.simplefilter("error", RuntimeWarning)

class Probe(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(1)
    def __init__(self, look):
        self.look = look

def in_workers(look, **options):
    with envherd.VectorEnv([lambda: Probe(look)] * 2, **options) as envs:
        return list(envs.call("look"))

def agree(look, **options):
    theirs = in_workers(look, **options)
    assert theirs == [look()] * 2, (theirs, look())
"""


@pytest.fixture
def program(run, script):
    """Runs a script beside the modules that are given by name, and requires that it says nothing on stderr."""

    def run_program(source, *arguments, quiet=True, **modules):
        for name, text in modules.items():
            script(text, name.replace("__", "/", 1) + ".py")
        done = run(PRELUDE + textwrap.dedent(source), *arguments)
        assert not (quiet and done.stderr), done.stderr
        return done

    return run_program


CONFIG = """
import dataclasses, enum, pathlib, types
import numpy as np

class Mode(enum.Enum):
    EASY, HARD = 1, 2

@dataclasses.dataclass(frozen=True)
class Physics:
    mass: float = 1.0

@dataclasses.dataclass
class Config:
    physics: Physics = Physics()
    sizes: list = dataclasses.field(default_factory=lambda: [1])
    mode: Mode = Mode.EASY

CFG, LATE, ROOT, MASK = Config(), None, pathlib.Path("a"), np.zeros(3)
ARGS, TABLE, TAGS = types.SimpleNamespace(rate=1), {"old": 1, "deep": {"x": 1}}, {"a"}

def scaled(x, by=2):
    return x * by

class Arm:
    @staticmethod
    def reach():
        return 1
    @property
    def grip(self):
        return 1
"""


def test_settings_of_every_shape_are_carried(program):
    program(
        """
        import argparse, functools, pathlib, config, user
        config.CFG.physics = config.Physics(5.0)
        config.CFG.sizes.append(7)
        config.CFG.mode = config.Mode.HARD
        config.LATE = argparse.Namespace(level=3, nested=config.Config(sizes=[9]))
        config.ROOT /= "b"
        config.MASK[1] = 4
        config.ARGS.rate = float("inf")
        config.TABLE["deep"]["x"] = 2
        del config.TABLE["old"]
        config.TAGS.add("b")
        config.BRAND_NEW = (1, "two")
        config.Arm.reach = staticmethod(lambda: 8)
        config.Arm.grip = property(lambda self: 9)
        plain = config.scaled
        config.scaled = functools.wraps(plain)(lambda x: plain(x) + 1)
        np.float = float
        agree(lambda: repr((vars(config.CFG), config.LATE, config.ROOT, config.MASK, config.ARGS, config.TABLE)))
        agree(lambda: (config.TAGS, config.BRAND_NEW, config.Arm.reach(), config.Arm().grip, config.scaled(3)))
        agree(lambda: (user.CFG is config.CFG, user.ROOT.name, user.late(), np.float(2)))
        assert in_workers(lambda: config.CFG.sizes, inherit="none") == [[1], [1]]
        """,
        config=CONFIG,
        user="from config import CFG, ROOT\ndef late():\n    import config\n    return config.LATE.level",
    )


def test_deleted_attributes_attributes_of_functions_and_new_bases_are_carried(program):
    program(
        """
        import rules
        class Slippery:
            def friction(self):
                return 0.1
        del rules.LIMIT, rules.OPTIONS.cap, rules.Hard.reward
        rules.bonus.weight = [3]
        rules.penalty.weight = 4
        rules.Hard.__bases__ = (Slippery, rules.Easy)
        agree(lambda: (hasattr(rules, "LIMIT"), vars(rules.OPTIONS), rules.Hard().reward()))
        agree(lambda: (rules.bonus.weight, rules.penalty.weight, rules.Hard().friction()))
        """,
        rules="""
        import types
        LIMIT, OPTIONS = 5, types.SimpleNamespace(cap=1, floor=0)
        def bonus(): pass
        def penalty(): pass
        penalty.weight = 1
        class Easy:
            def reward(self): return 1
            def friction(self): return 1.0
        class Hard(Easy):
            def reward(self): return -1
        """,
    )


@pytest.mark.slow
def test_settings_behind_getters_and_contexts_and_the_order_of_a_dict_are_carried(program, monkeypatch):
    monkeypatch.setenv("ENVHERD_PORTABLE", "1")  # or a snapshot would bring what was not carried
    program(
        """
        import store
        store.options().level = 4
        store.table()["rate"] = 0.5
        store.PHASE.set("evaluation")
        store.LOCAL.scale = 3
        store.TASKS["reach"] = store.TASKS.pop("reach")
        store.QUEUE.move_to_end("last", last=False)
        store.Terrain.cost = lambda self: 9
        store.engine()
        agree(lambda: (store.options().level, store.table(), store.PHASE.get(), store.LOCAL.scale))
        agree(lambda: (list(store.TASKS), list(store.QUEUE), store.Terrain.MUD.cost()))
        # A snapshot would bring the engine along.
        assert in_workers(lambda: (store.PHASE.get(), store.engine.cache_info().currsize)) == [("evaluation", 0)] * 2
        """,
        store="""
        import collections, contextvars, dataclasses, enum, functools, os, threading
        PHASE, LOCAL = contextvars.ContextVar("phase", default="training"), threading.local()
        TASKS, QUEUE = {"reach": 1, "push": 2}, collections.OrderedDict(first=[], last=[])
        @dataclasses.dataclass
        class Options:
            level: int = 0
        class Engine:
            def __init__(self): self.pid = os.getpid()
        class Terrain(enum.Enum):
            MUD = 1
            def cost(self): return 1
        @functools.lru_cache
        def options(): return Options()
        @functools.cache
        def table(): return {"rate": 1}
        @functools.cache
        def engine(): return Engine()
        """,
    )


ATTRIBUTE_DICTS = """
import gymnasium as gym

class Strict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

class Lenient(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__

class Growing(dict):
    __setattr__ = dict.__setitem__
    def __getattr__(self, name):
        return self.setdefault(name, Growing())

class Unready:
    def __getattr__(self, name):
        raise RuntimeError("not configured yet")
    def __call__(self):
        pass

class Shaping(Strict):
    def __call__(self, reward):
        return reward * self.scale

STRICT, LENIENT, GROWING, UNREADY = Strict(scale=1), Lenient(scale=1), Growing(scale=1), Unready()

class Scaled(gym.RewardWrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.shaping, self.hook = Shaping(scale=7), UNREADY
    def reward(self, reward):
        assert UNREADY is not None and list(GROWING) == ["scale"]
        return self.shaping(STRICT.scale * LENIENT.scale * GROWING.scale)
"""


@pytest.mark.slow
def test_configs_that_answer_for_every_attribute_are_carried_and_left_as_they_are(program):
    program(
        """
        import dotted
        dotted.STRICT.scale, dotted.LENIENT.scale, dotted.GROWING.scale = 2, 3, 5
        with envherd.VectorEnv([dotted.Scaled] * 3, recover="replay") as envs:
            envs.reset(seed=0)
            assert envs.step([0, 0, 0])[1].tolist() == [210] * 3

        def policy_fn(weights):
            return lambda observations: np.full(len(observations), weights.action[0])
        for kind in dotted.Strict, dotted.Lenient, dotted.Growing:
            weights = kind(action=np.ones(1, int))
            with envherd.Collector([dotted.Scaled] * 2, policy_fn, weights, steps=2) as batches:
                batch = batches.collect()
                assert (batch.actions == 1).all() and (batch.rewards == 210).all() and list(weights) == ["action"]
        assert list(dotted.GROWING) == ["scale"]
        """,
        dotted=ATTRIBUTE_DICTS,
    )


def test_configs_that_the_standard_pickle_breaks_travel_there_and_back(program):
    program(
        """
        class Delegating:
            def __init__(self, values): self._values = values
            def __getattr__(self, name): return self._values[name]
            def __getstate__(self): return vars(self)
        class Optional:
            __slots__ = ("size",)
            def __init__(self): self.size = 2
            def __getattr__(self, name): return None
            def __getstate__(self): return None, {"size": self.size}
        class OwnDict(dict):
            def __init__(self, **values):
                super().__init__(**values)
                self.__dict__ = self
        def use(delegating, optional, own):
            own["added"] = 3
            return delegating.rate, optional.size, optional.other, own.first, own.added
        configs = Delegating({"rate": 1}), Optional(), OwnDict(first=0)
        assert in_workers(lambda: use(*configs), inherit="none") == [(1, 2, None, 0, 3)] * 2
        assert use(*in_workers(lambda: configs, inherit="none")[0]) == (1, 2, None, 0, 3)
        with envherd.Actors(lambda actor: actor.send(actor.weights()), 1, weights=configs, inherit="none") as actors:
            assert use(*next(actors).data) == (1, 2, None, 0, 3)
        """
    )


def test_a_sentinel_of_a_module_stays_itself(program):
    program(
        """
        import modes
        from modes import FAST
        modes.MODE, modes.FRESH = FAST, object()
        agree(lambda: (FAST is modes.FAST, modes.MODE is modes.FAST, modes.MODE is modes.EXACT, type(modes.FRESH)))
        assert in_workers(lambda: modes.EXACT) == [modes.EXACT] * 2
        """,
        modes="EXACT, FAST = object(), object()\nMODE = EXACT",
    )


def test_settings_are_there_for_an_import_that_reads_them_even_mid_run(program):
    program(
        """
        import conf
        conf.load(hz=50)
        import sim
        agree(lambda: __import__("sim").DT)
        agree(lambda: __import__("late").RATE)
        """,
        conf="VALUES = {}\ndef load(**given):\n    VALUES.update(given)",
        sim="import conf\nDT = 1 / conf.VALUES['hz']",
        late="import conf\nRATE = conf.VALUES['hz']",
    )


def test_a_registry_is_carried_and_an_import_may_still_fill_it(program):
    program(
        """
        import suite, plugin, patcher
        suite.register("script", lambda: 3)
        def look():
            import suite
            first = sorted(suite.TASKS)
            import plugin
            return first, sorted(suite.TASKS), sorted(suite.ORDER), suite.TASKS["script"](), suite.SPEED
        agree(look)
        """,
        suite="""
            TASKS, ORDER, SPEED = {}, [], 1
            def register(name, task):
                assert name not in TASKS, name
                TASKS[name] = task
                ORDER.append(name)
        """,
        plugin="import suite\nsuite.register('plugin', 'some.module:Task')",
        patcher="import suite\nsuite.SPEED = 6",
    )


@pytest.mark.parametrize(
    "engine",
    [
        "_engine = threading.Lock(); _up = True",
        "_engine = Engine(); _up = True",
        "_up = True",
    ],
)
def test_an_engine_that_the_caller_started_starts_afresh_and_its_settings_stay(engine, program):
    program(
        """
        import sim
        sim.GRAVITY = 2
        sim.ensure()
        def look():
            sim.ensure()
            return sim.GRAVITY, os.path.exists(f"started-{os.getpid()}")
        agree(look)
        """,
        sim=f"""
            import os, threading
            GRAVITY, _engine, _up = 9, None, False
            class Engine:
                def close(self): pass
            def ensure():
                global _engine, _up
                if not _up:
                    open(f"started-{{os.getpid()}}", "w").close()
                    {engine}
        """,
    )


def test_what_belongs_to_each_process_is_left_to_it(program):
    program(
        """
        import sim
        look = lambda: (sim.rng.random(), sim.PID == os.getpid(), sim.LEVEL, sim.DOUBLE)
        first, second = in_workers(look, env_vars={"LEVEL": 4})
        assert first[0] != second[0] and first[1:] == (True, 4, 8), (first, second)
        """,
        sim="""
            import os, numpy as np
            rng, PID = np.random.default_rng(), os.getpid()
            LEVEL = int(os.environ.get("LEVEL", 1))
            DOUBLE = 2 * LEVEL
        """,
    )


@pytest.mark.parametrize("flag", ["True", "False"])
def test_an_edit_is_no_setting(flag, program):
    program(
        f"""
        sys.dont_write_bytecode = {flag}
        import sim
        open("sim.py", "w").write("SPEED = 200\\ndef power():\\n    return 300")
        assert in_workers(lambda: (sim.SPEED, sim.power())) == [(200, 300)] * 2
        """,
        sim="SPEED = 1\n\ndef power():\n    return 1",
    )


@pytest.mark.parametrize(("reads", "count"), [("sim.guard", 1), ("sim.other", 0)])
def test_a_handle_that_cannot_be_carried_is_named_once_if_the_workers_can_read_it(reads, count, program, monkeypatch):
    monkeypatch.setenv("ENVHERD_PORTABLE", "1")
    done = program(
        f"""
        import sim
        warnings.simplefilter("default")
        sim.lock_up()
        in_workers(lambda: str({reads}))
        """,
        sim="import threading\nguard, other = 5, 6\ndef lock_up():\n    exec('guard = threading.Lock()', globals())",
        quiet=False,
    )
    assert done.stderr.count("sim.guard is a lock in your program, but 5 in its workers") == count
    assert done.stderr.count("initializer=") == count


def test_the_other_front_ends_inherit_too(program):
    program(
        """
        import sim
        sim.LEVEL = 7
        with envherd.Pool(1) as pool:
            assert pool.submit(sim.level).result() == 7
        with envherd.Actors(lambda actor: actor.send(sim.level()), 1) as actors:
            assert next(actors).data == 7
        make = lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: sim.level())
        with envherd.Evaluator(make, lambda _: lambda _: 0, 1) as evaluator:
            assert evaluator.evaluate([0], max_steps=1).fitness == [7]
        """,
        sim="LEVEL = 1\ndef level():\n    return LEVEL",
    )


def test_gin_with_macros_references_scopes_and_the_scripts_own(program):
    pytest.importorskip("gin")
    program(
        """
        import gin, task
        @gin.configurable
        def bonus(amount=0):
            return amount
        gin.parse_config(["N = 4", "make.size = %N", "make.extra = @bonus()", "bonus.amount = 3", "big/make.size = 40"])
        def look():
            with gin.config_scope("big"):
                big = task.make()
            return task.make(), big
        agree(look)
        """,
        task="import gin\n@gin.configurable\ndef make(size=1, extra=0):\n    return size + extra",
    )


def test_absl_flags_of_the_script_and_of_a_module(program):
    pytest.importorskip("absl")
    program(
        """
        from absl import app, flags
        import game
        FLAGS, RATE = flags.FLAGS, flags.DEFINE_float("rate", 0.1, "")
        app.run(lambda _: agree(lambda: (FLAGS.rate, RATE.value, game.MAP.value)))
        """,
        *("--rate=0.5", "--map=dunes"),
        game="from absl import flags\nMAP = flags.DEFINE_string('map', 'flat', '')",
    )


def test_hydra_and_omegaconf(program):
    pytest.importorskip("hydra")
    program(
        """
        import hydra, conf
        from hydra.core.hydra_config import HydraConfig
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("twice", lambda x: 2 * x)
        class Arm:
            def __init__(self, size):
                self.size = size
        @hydra.main(version_base=None)
        def main(cfg):
            conf.CFG.merge_with(cfg)
            agree(lambda: (conf.CFG.n, hydra.utils.instantiate(conf.CFG.arm).size, HydraConfig.get().job.name))
        main()
        """,
        *("+n=4", "+arm={_target_:__main__.Arm,size:'${twice:${n}}'}"),
        conf="from omegaconf import OmegaConf\nCFG = OmegaConf.create({'n': 1})",
    )


def test_loguru_lines_reach_the_callers_sinks_once(program):
    pytest.importorskip("loguru")
    program("""
        from loguru import logger
        logger.remove()
        logger.add("run.log", level="INFO", format="{level} {function} {message}")
        def look():
            logger.debug("hidden"), logger.info("stepped {}", 3)
        in_workers(look)
        logger.remove()
        assert open("run.log").read() == "INFO look stepped 3\\n" * 2
    """)


def test_main_resolves_the_scripts_names_and_a_class_keeps_its_state(program):
    program("""
        import functools, pickle
        LIMITS = {"speed": 3}
        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)
        def look():
            from __main__ import LIMITS
            return LIMITS, fib(20), pickle.loads(b"c__main__\\nTally\\n.").__name__
        class Tally:
            count, scale = 0, 1
            @classmethod
            def add(cls):
                cls.count += 1
                return cls.count * cls.scale
        agree(look)
        with envherd.Pool(1) as pool:
            assert [pool.submit(Tally.add).result() for _ in "ab"] == [1, 2]
            Tally.scale = 10
            assert pool.submit(Tally.add).result() == 10
    """)


@pytest.mark.slow
def test_a_seeded_program_builds_the_same_worlds_and_no_two_alike(program):
    source = """
        import random
        random.seed(1), np.random.seed(2)
        def make():
            world = random.random(), np.random.random()
            return Probe(lambda: world)
        for workers in int(sys.argv[1]), 3:
            with envherd.VectorEnv([make] * 3, num_workers=workers) as envs:
                print(*(number for world in envs.call("look") for number in world))
        assert random.random() == random.Random(1).random()
    """
    worlds = program(source, 1).stdout
    assert worlds == program(source, 2).stdout and len(set(worlds.split())) == 12


def test_an_error_filter_raises_where_the_env_warns(program):
    program("""
        warnings.filterwarnings("error", "unstable")
        def look():
            try:
                warnings.warn("unstable contact")
            except UserWarning:
                return "raised"
        agree(look)
    """)


@pytest.mark.slow
def test_training_and_building_in_the_caller_give_no_warning(program):
    for package in ("stable_baselines3", "mujoco", "ale_py"):
        pytest.importorskip(package)
    done = program(
        """
        import ale_py, envherd.sb3
        from stable_baselines3 import PPO
        from stable_baselines3.common.env_util import make_atari_env, make_vec_env
        PPO("MlpPolicy", make_vec_env("Hopper-v5"), n_steps=64).learn(64)
        make_atari_env("PongNoFrameskip-v4").reset()
        for make, name in (make_vec_env, "Hopper-v5"), (make_atari_env, "PongNoFrameskip-v4"):
            with make(name, 4, vec_env_cls=envherd.sb3.VecEnv) as envs:
                envs.reset()
                assert envs.num_workers == min(4, envherd._runtime.system.machine.usable_cores())
        """,
        quiet=False,
    )
    assert "Warning" not in done.stderr and "envherd" not in done.stderr


@linux_only
def test_a_snapshot_has_everything_also_after_a_restart(program):
    program(
        """
        import multiprocessing as mp, sqlite3, tempfile, counters
        folder, database = tempfile.TemporaryDirectory(), sqlite3.connect(":memory:", check_same_thread=False)
        class Mark: pass
        def look():
            with counters.STEPS.get_lock():
                counters.STEPS.value += 1
            return database.execute("select 5").fetchone(), Mark(), np.random.random(), os.environ["ROLE"]
        with envherd.VectorEnv([lambda: Probe(look)] * 2, max_restarts=1, env_vars={"ROLE": "env"}) as envs:
            first, second = envs.call("look")
            os.kill(envs.stats()[0].pid, 9)
            assert envs.call("look")[0][::3] == ((5,), "env")
        assert type(first[1]) is Mark and first[2] != second[2] and os.path.isdir(folder.name)
        assert counters.STEPS.value == 4
        assert in_workers(lambda: counters.STEPS.value) == [4, 4]
        """,
        counters="import multiprocessing as mp\nSTEPS = mp.Value('i', 0)",
        quiet=False,
    )


@linux_only
@pytest.mark.parametrize(
    "setting",
    ["store.PHASE = contextvars.ContextVar('phase', default=4)", "store.PHASE.set(multiprocessing.Value('i', 4))"],
)
def test_a_context_variable_that_cannot_be_carried_is_inherited(program, setting):
    program(
        f"""
        import contextvars, multiprocessing, store
        {setting}
        assert in_workers(lambda: getattr(store.PHASE.get(), "value", store.PHASE.get())) == [4, 4]
        """,
        store="import contextvars; PHASE = contextvars.ContextVar('phase', default=0)",
    )


def test_a_failed_start_says_what_was_carried(program):
    done = program(
        """
        import sim
        sim.JOINTS = 0
        def make():
            import sim
            return Probe(1 / sim.JOINTS)
        try:
            envherd.VectorEnv([make])
        except ZeroDivisionError as error:
            print(error, *getattr(error, "__notes__", ()), error.__cause__)
        """,
        sim="JOINTS = 2",
    )
    assert "carried from your program: sim.JOINTS" in done.stdout
    assert 'inherit="none"' in done.stdout


@pytest.mark.slow
def test_a_worker_may_import_sb3_by_itself(program):
    pytest.importorskip("stable_baselines3")
    program(
        """
        import stable_baselines3
        def look():
            import fsspec, stable_baselines3
            return stable_baselines3.PPO.__name__, sorted(fsspec.utils.compressions)
        agree(look)
        """
    )


@pytest.mark.slow
def test_a_variable_outweighs_jaxs_setting(program):
    pytest.importorskip("jax")
    program(
        """
        import jax
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_debug_nans", True)
        look = lambda: [jax.config.values[name] for name in ("jax_platforms", "jax_enable_x64", "jax_debug_nans")]
        seen = in_workers(look, env_vars={"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "0"})
        assert seen == [["cpu", False, True]] * 2, seen
        """
    )


def test_a_module_may_set_up_gin_and_loguru_as_it_is_imported(program):
    pytest.importorskip("gin")
    pytest.importorskip("loguru")
    done = program(
        """
        import arm
        def look():
            import arm
            return arm.reach()
        assert in_workers(look) == [7, 7]
        """,
        arm="""
            import sys, gin
            from loguru import logger
            gin.constant("LENGTH", 7)
            logger.remove()
            logger.level("ARM", no=33)
            logger.add(sys.stdout, format="{level} {message}")
            def reach():
                logger.log("ARM", "reaching")
                return gin.query_parameter("LENGTH")
        """,
    )
    assert done.stdout.splitlines() == ["ARM reaching"] * 2


def test_a_later_group_gets_later_settings_though_a_module_is_read_once(program):
    program(
        """
        import gymnasium.envs.classic_control as control, knobs, tuner
        look = lambda: (control.PendulumEnv.metadata["render_fps"], knobs.CONFIG)
        agree(look)
        tuner.tune()
        agree(look)
        knobs.CONFIG = {"rate": 5}
        tuner.tune()
        agree(look)
        """,
        knobs="CONFIG = {'rate': 1}",
        tuner="""
            import knobs
            from gymnasium.envs.classic_control import PendulumEnv
            def tune():
                PendulumEnv.metadata["render_fps"] += 1
                knobs.CONFIG["rate"] += 1
        """,
    )


SINGLETONS = """
import os

class Single(type):
    made = {}
    def __call__(cls, *args, **kwargs):
        if cls not in cls.made:
            cls.made[cls] = super().__call__(*args, **kwargs)
        return cls.made[cls]

class ByMetaclass(metaclass=Single):
    def __init__(self, level=1):
        self.level = level

class ByNew:
    made = None
    def __new__(cls, level=1):
        if cls.made is None:
            cls.made = super().__new__(cls)
            cls.made.level = level
        return cls.made

class ByInit:
    made = None
    ready = False
    def __new__(cls, *args, **kwargs):
        if cls.made is None:
            cls.made = super().__new__(cls)
        return cls.made
    def __init__(self, level=1):
        if not self.ready:
            self.ready = True
            self.level = level

class Process(metaclass=Single):
    def __init__(self):
        self.pid = os.getpid()

def levels():
    return ByMetaclass().level, ByNew().level, ByInit().level
"""


@pytest.mark.parametrize(
    "lines",
    [
        "sim.ByMetaclass(5); sim.ByNew(6); sim.ByInit(level=7)",
        "sim.ByMetaclass().level = 5; sim.ByNew().level = 6; sim.ByInit().level = 7",
    ],
)
def test_a_singleton_keeps_what_the_program_gave_it(lines, program):
    program(f"import sim\n{lines}\nagree(lambda: sim.levels())", sim=SINGLETONS)


def test_a_singleton_that_was_given_nothing_is_made_by_each_worker(program):
    program(
        """
        import sim
        sim.Process()
        sim.ByMetaclass().level = 5
        assert in_workers(lambda: (sim.Process().pid == os.getpid(), sim.ByMetaclass().level)) == [(True, 5)] * 2
        """,
        sim=SINGLETONS,
    )


@linux_only  # a lambda from cached bytecode pickles otherwise, and it then takes a snapshot
def test_a_setting_below_a_key_that_plain_pickle_refuses_is_carried(program):
    program(
        """
        import sim
        for options in sim.RULES.values():
            options["weight"] = 2
        agree(lambda: list(sim.RULES.values())[-1])
        """,
        sim="RULES = {(lambda state: state > 0): {'weight': 1}}",
    )


def test_a_set_whose_members_were_exchanged_for_others_of_their_type_is_carried(program):
    program(
        """
        import pathlib, sim
        sim.MODES = {sim.Mode.HARD}
        sim.FOLDERS = frozenset({pathlib.Path("b")})
        sim.PAIRS = {(sim.Mode.HARD, 1)}
        agree(lambda: (sim.MODES, sim.FOLDERS, sim.PAIRS, sim.NOTHING in sim.MARKS))
        """,
        sim="""
        import enum, pathlib
        Mode = enum.Enum("Mode", "EASY HARD")
        MODES, FOLDERS, PAIRS = {Mode.EASY}, frozenset({pathlib.Path("a")}), {(Mode.EASY, 1)}
        NOTHING = object()
        MARKS = {NOTHING}
        """,
    )


def test_a_number_that_workers_choose_otherwise_than_the_program_is_named(program, monkeypatch):
    monkeypatch.setenv("ENVHERD_PORTABLE", "1")
    done = program(
        """
        import sim
        warnings.simplefilter("default", RuntimeWarning)
        sim.start(5)
        with envherd.VectorEnv([lambda: sim.Env(gym.make("CartPole-v1"))]) as envs:
            envs.reset()
            for _ in range(3):
                envs.step([0])
        """,
        quiet=False,
        sim="""
        import threading, gymnasium as gym
        started, lock, level = False, None, 0
        def start(wanted):
            global started, lock, level
            if not started:
                started, lock, level = True, threading.Lock(), wanted
        class Env(gym.Wrapper):
            def reset(self, **options):
                start(1)
                return super().reset(**options)
        """,
    )
    assert "sim.level is 5 in your program" in done.stderr


@pytest.mark.parametrize(("call", "is_named"), [("Engine(**options)", False), ("Engine()", True)])
def test_a_singleton_that_cannot_travel_is_named_only_if_workers_make_another(call, is_named, program, monkeypatch):
    monkeypatch.setenv("ENVHERD_PORTABLE", "1")
    done = program(
        """
        import sim
        warnings.simplefilter("default", RuntimeWarning)
        sim.Engine(level=4)
        with envherd.VectorEnv([lambda: sim.Env(gym.make("CartPole-v1"))]) as envs:
            envs.reset()
            for _ in range(3):
                envs.step([0])
        """,
        quiet=not is_named,
        singletons=SINGLETONS,
        sim=f"""
        import threading, gymnasium as gym, singletons
        class Engine(metaclass=singletons.Single):
            def __init__(self, level=1):
                self.level, self.lock = level, threading.Lock()
        class Env(gym.Wrapper):
            def reset(self, **others):
                options = dict(level=4)
                {call}
                return super().reset(**others)
        """,
    )
    assert ("Single.made[the class Engine] was made on demand" in done.stderr) == is_named


@pytest.mark.slow
def test_torchs_switches_and_default_device_are_carried_in_any_combination(program):
    pytest.importorskip("torch")
    program(
        """
        import functools, torch
        def read(path):
            try:
                return functools.reduce(getattr, path.split("."), torch.backends)
            except (RuntimeError, AttributeError):
                return None
        paths = [f"{each}.fp32_precision" for each in ("cudnn.conv", "cudnn.rnn", "cuda.matmul", "mkldnn.conv")]
        look = lambda: ([*map(read, paths), read("cudnn.allow_tf32")], torch.ones(1).device.type)
        torch.backends.fp32_precision = "ieee"
        torch.backends.cudnn.conv.fp32_precision = "tf32"
        torch.backends.mkldnn.conv.fp32_precision = "bf16"
        torch.set_default_device("meta")
        agree(look)
        """
    )


@pytest.mark.slow
def test_any_option_of_jax_is_carried(program):
    pytest.importorskip("jax")
    program(
        """
        import jax
        wanted = {"jax_threefry_partitionable": False, "jax_numpy_dtype_promotion": "strict"}
        for name, value in wanted.items():
            jax.config.update(name, value)
        agree(lambda: [jax.config.values[name] for name in wanted])
        """
    )


def test_a_callback_of_mujoco_is_carried(program):
    pytest.importorskip("mujoco")
    program(
        """
        import mujoco
        def look():
            import mujoco
            mujoco.mj_step(env.model, env.data)
            return env.data.ctrl.tolist()
        def make():
            global env
            callback = mujoco.get_mjcb_control()
            mujoco.set_mjcb_control(None)  # a model cannot be compiled under one
            env = gym.make("InvertedPendulum-v5").unwrapped
            mujoco.set_mjcb_control(callback)
            return Probe(look)
        mujoco.set_mjcb_control(lambda model, data: data.ctrl.fill(0.5))
        with envherd.VectorEnv([make]) as envs:
            assert envs.call("look") == ([0.5],)
        """
    )


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs the filters of a context")
def test_the_error_filters_of_a_context_are_carried(program, monkeypatch):
    monkeypatch.setenv("PYTHON_CONTEXT_AWARE_WARNINGS", "1")
    program("""
        def look():
            try:
                warnings.warn("unstable contact")
            except UserWarning:
                return "raised"
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "unstable")
            agree(look)
    """)
