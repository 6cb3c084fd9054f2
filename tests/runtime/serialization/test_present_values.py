"""What is sent to a worker is what the program has at that moment."""

import pytest

from envherd._runtime import system


@pytest.mark.slow
@pytest.mark.parametrize("front_end", ["pool", "pool in a snapshot", "call", "actors"])
def test_state_that_changes_at_random_arrives_as_cloudpickle_would_bring_it(front_end, run_file):
    if "snapshot" in front_end and not system.machine.CAN_SNAPSHOT:
        pytest.skip("needs snapshots")
    assert run_file("changes_between_sends.py", front_end).stdout.split() == ["100"]


def test_what_a_task_assigns_stays_only_until_the_program_changes_what_it_was_made_from(run):
    run("""
        import envherd
        class Grid:
            size, cells = 2, None
        scale, table, history = 1, None, []
        def cells():
            was = Grid.cells
            Grid.cells = Grid.cells or [0] * Grid.size
            return was is None, len(Grid.cells)
        def scaled():
            global table
            was = table
            table = table or [scale]
            history.append(0)
            return was is None, table, len(history)
        with envherd.Pool(1) as pool:
            seen = [pool.submit(cells).result() for Grid.size in (2, 2, 3, 2)]
            assert seen == [(True, 2), (False, 2), (True, 3), (True, 2)], seen
            seen = [pool.submit(scaled).result() for globals()["scale"] in (1, 1, 5, 1)]
            assert seen == [(True, [1], 1), (False, [1], 1), (True, [5], 1), (True, [1], 1)], seen
    """)


def test_a_task_and_the_methods_that_it_calls_share_their_globals(run):
    run("""
        import envherd
        weights = [0]
        class Agent:
            def act(self):
                return weights[0]
        def score(value):
            weights[0] += value
            return Agent().act()
        with envherd.Pool(1) as pool:
            assert list(pool.map(score, [1, 2, 3])) == [1, 2, 3]
    """)


def test_a_global_that_the_initializer_only_read_follows_the_program(run):
    run("""
        import envherd
        config, filled = {"rate": 1}, {}
        def prepare():
            filled["first"] = config["rate"]
        with envherd.Pool(1, initializer=prepare) as pool:
            for config["rate"] in 1, 2, 1:
                assert pool.submit(lambda: (config["rate"], filled)).result() == (config["rate"], {"first": 1})
    """)


def test_a_late_look_into_main_does_not_bring_back_the_classes_of_the_start(run):
    run("""
        import envherd
        class Config:
            rate = 1
        def helper():
            return Config.rate
        def task():
            import __main__
            getattr(__main__, "hel" + "per")
            return Config.rate
        with envherd.Pool(1) as pool:
            Config.rate = 2
            assert pool.submit(task).result() == 2
    """)


def test_an_envs_class_and_globals_keep_what_the_env_did_to_them(run):
    run("""
        import gymnasium, envherd
        steps = 0
        class Counting(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(1)
            visits, level = [], 0
            def visit(self, _):
                global steps
                steps += 1
                self.visits.append(self.level)
                return steps, self.visits
        with envherd.VectorEnv([Counting]) as envs:
            seen = [envs.call("visit", Counting)[0] for Counting.level in (0, 0, 7)]
        assert seen == [(1, [0]), (2, [0, 0]), (3, [0, 0, 7])], seen
    """)


def test_a_module_that_is_registered_with_cloudpickle_is_sent_as_it_is_now(run, script):
    script("RATE = 1\ndef rate():\n    return RATE", "knobs.py")
    run("""
        import cloudpickle, envherd, knobs
        cloudpickle.register_pickle_by_value(knobs)
        with envherd.Pool(1) as pool:
            assert [pool.submit(knobs.rate).result() for knobs.RATE in (2, 3, 2)] == [2, 3, 2]
    """)
