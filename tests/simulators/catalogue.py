"""The simulators, each as its user would write it: the imports, and the body of a factory that is given `index`."""

import dataclasses
import textwrap


@dataclasses.dataclass(frozen=True)
class Simulator:
    """What docs/simulators.md says of one simulator.

    Attributes:
        exact: which cases of `scenarios.disturbed` come back exactly.
        keep: what they need as `keep=`.
    """

    imports: str
    factory: str
    exact: tuple[str, ...] = ("first", "later", "resumed")
    keep: tuple[str, ...] = ()

    def program(self, at_top: bool, in_factory: bool) -> str:
        """The source of a script, whose `make` is handed to `scenarios.main`."""
        body = f"{self.imports if in_factory else ''}\n{textwrap.dedent(self.factory)}"
        return (
            f"import gymnasium as gym\nimport scenarios\n{self.imports if at_top else ''}\n"
            f"def make(index):\n{textwrap.indent(body, '    ')}\n"
            f"scenarios.main(make, keep={list(self.keep)})\n"
        )


SIMULATORS = {
    "dm_control": Simulator(
        "import shimmy",
        """
        size = {"width": 32, "height": 32}
        return gym.make("dm_control/cheetah-run-v0", render_mode="rgb_array", render_kwargs=size)
        """,
    ),
    "robosuite": Simulator(
        "import robosuite\nfrom robosuite.wrappers import GymWrapper",
        """
        env = GymWrapper(robosuite.make("Lift", robots="Panda", has_offscreen_renderer=False, use_camera_obs=False))
        env.metadata = {}  # it is None, which no vector env takes
        return env
        """,
    ),
    "gymnasium_robotics": Simulator("import gymnasium_robotics", 'return gym.make("FetchPush-v4")'),
    "metaworld": Simulator(
        "import metaworld",
        'return gym.make("Meta-World/MT1", env_name="reach-v3", seed=index)',
        keep=("_last_stable_obs",),
    ),
    "panda_gym": Simulator(
        "import panda_gym", 'return scenarios.SeedEachReset(gym.make("PandaPush-v3"))', exact=("first",)
    ),
    "highway_env": Simulator("import highway_env", 'return gym.make("highway-fast-v0")'),
    "vizdoom": Simulator(
        "from vizdoom import gymnasium_wrapper",
        """
        import os
        os.makedirs("_vizdoom", exist_ok=True)  # of two games that make it at once, one exits
        return gym.make("VizdoomBasic-v1")
        """,
    ),
    "stable_retro": Simulator(
        "import stable_retro",
        'return stable_retro.make("Airstriker-Genesis-v0", render_mode="rgb_array")',
    ),
    "sumo_rl": Simulator(
        "import sumo  # sets SUMO_HOME\nimport sumo_rl",
        """
        net = sumo_rl.__path__[0] + "/nets/single-intersection/single-intersection"
        return gym.make("sumo-rl-v0", net_file=net + ".net.xml", route_file=net + ".rou.xml", sumo_warnings=False)
        """,
        keep=("sumo_seed", "episode", "rewards"),
    ),
    "grid2op": Simulator(
        "import grid2op\nfrom grid2op.gym_compat import BoxGymObsSpace, DiscreteActSpace, GymEnv",
        """
        grid = grid2op.make("rte_case5_example", test=True)
        env = GymEnv(grid)
        env.observation_space = BoxGymObsSpace(grid.observation_space, attr_to_keep=["rho", "load_p"])
        env.action_space = DiscreteActSpace(grid.action_space, attr_to_keep=["set_line_status_simple"])
        return scenarios.SeedEachReset(env)
        """,
    ),
    "minigrid": Simulator("import minigrid", 'return gym.make("MiniGrid-DoorKey-6x6-v0")'),
    "mujoco_egl": Simulator(
        "import mujoco\nfrom OpenGL import GL",
        'return gym.make("InvertedPendulum-v5", render_mode="rgb_array", width=32, height=32)',
    ),
    "numba": Simulator(
        "import numba, llvmlite",
        """
        copy = numba.njit(lambda observation: observation.copy())
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), copy, None)
        """,
    ),
}
