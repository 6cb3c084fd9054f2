"""Programs and envs that use a real GPU."""

import asyncio
import copy
import importlib.util
import os
import pickle
import signal

import gymnasium as gym
import numpy as np
import pytest

import envherd

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"), pytest.mark.timeout(300)]


class Drifting(gym.Env):
    """Its state lies on the GPU, and its noise comes from CUDA's global generator."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, model=None):
        self.model = model or torch.nn.Identity()

    def reset(self, *, seed=None, options=None):
        self.state = torch.rand(3, device="cuda")
        return self.state.cpu().numpy(), {}

    def step(self, action):
        with torch.no_grad():
            self.state = self.model(self.state) + torch.rand(3, device="cuda") * int(action)
        return self.state.cpu().numpy(), 0.0, False, False, {"total": self.state.sum()}

    def index_past_the_end(self):
        return self.state[torch.tensor([7], device="cuda")].item()

    def pid(self):
        return os.getpid()


def rollout(envs, between=lambda step: None):
    seen = [envs.reset(seed=3)[0]]
    for step in range(6):
        between(step)
        seen.append(envs.step(np.ones(envs.num_envs, int))[0])
    return np.array(seen)


ENV_MODULE = """
import gymnasium as gym, numpy as np
{first}

class Env(gym.Env):
    observation_space = gym.spaces.Box(0, 9, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.array([float({total})], np.float32), {{}}
"""
TORCH_TOTAL = "torch.ones(3, device='cuda').sum()"


@pytest.mark.parametrize(
    ("package", "first", "total"),
    [
        ("torch", "import torch", TORCH_TOTAL),
        ("torch", "import torch; torch.cuda.is_available()", TORCH_TOTAL),
        ("torch", "import torch; torch.cuda.device_count()", TORCH_TOTAL),
        ("torch", "import torch; ONES = torch.ones(3, device='cuda')", "ONES.sum()"),
        ("cupy", "import cupy; ONES = cupy.ones(3)", "ONES.sum()"),
        ("jax", "import jax.numpy as jnp; ONES = jnp.ones(3)", "ONES.sum()"),
    ],
    ids=["untouched", "asked for", "counted", "started", "started by CuPy", "started by JAX"],
)
def test_workers_use_the_gpu_whatever_an_import_did_to_it(script, run, package, first, total):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    script(ENV_MODULE.format(first=first, total=total), "simulator.py")
    program = """
        import envherd, simulator
        simulator.Env().reset()
        with envherd.VectorEnv([simulator.Env] * 2) as envs:
            print(*envs.reset()[0].flat)
    """
    sharing = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert run(program, env=sharing, timeout=200).stdout.split() == ["3.0", "3.0"]


def test_a_seed_gives_each_env_its_own_noise_however_they_are_packed():
    model = torch.nn.Linear(3, 3).cuda()
    rollouts = []
    for workers in (0, 1, 2):
        with envherd.VectorEnv([lambda: Drifting(model)] * 2, num_workers=workers) as envs:
            rollouts.append(rollout(envs))
    assert (rollouts[0][:, 0] != rollouts[0][:, 1]).all()
    np.testing.assert_array_equal(rollouts[0], rollouts[1])
    np.testing.assert_array_equal(rollouts[0], rollouts[2])


def test_a_killed_env_is_replayed_with_the_same_noise():
    with envherd.VectorEnv([Drifting] * 2) as envs:
        expected = rollout(envs)
    with envherd.VectorEnv([Drifting] * 2, max_restarts=1, recover="replay") as envs:
        victim = envs.call("pid")[0]
        seen = rollout(envs, lambda step: step == 3 and os.kill(victim, signal.SIGKILL))
        assert envs.call("pid")[0] != victim
    np.testing.assert_array_equal(seen, expected)


def test_actions_and_infos_on_the_gpu_arrive_as_in_a_plain_loop():
    actions = torch.ones(2, dtype=torch.long, device="cuda")
    plain = gym.vector.SyncVectorEnv([Drifting] * 2)
    plain.reset()
    theirs = plain.step(actions)[4]["total"]
    with envherd.VectorEnv([Drifting] * 2) as envs:
        before = envs.reset(seed=0)[0]
        after, *_, infos = envs.step(actions)
    assert (after > before).all()
    assert [type(each) for each in infos["total"]] == [type(each) for each in theirs]
    np.testing.assert_allclose([each.item() for each in infos["total"]], after.sum(axis=1), rtol=1e-6)


def test_a_kernel_that_fails_in_a_worker_leaves_the_programs_gpu_usable():
    ones = torch.ones(3, device="cuda")
    with envherd.VectorEnv([Drifting]) as envs:
        envs.reset()
        with pytest.raises(RuntimeError, match="device-side assert"):
            envs.call("index_past_the_end")
    assert ones.sum().item() == 3


def test_a_collectors_policy_on_the_gpu_gives_one_batch_wherever_it_runs():
    weights = torch.nn.Linear(4, 2).cuda().state_dict()

    def policy_fn(weights):
        network = torch.nn.Linear(4, 2).cuda()
        network.load_state_dict(weights)

        def act(observations):
            logits = network(torch.as_tensor(observations, device="cuda"))
            return torch.distributions.Categorical(logits=logits).sample(), {"logits": logits}

        return act

    batches = []
    for place in ("caller", "workers"):
        env_fns = [lambda: gym.make("CartPole-v1")] * 4
        with envherd.Collector(env_fns, policy_fn, weights, steps=40, groups=2, seed=0, policy_in=place) as collector:
            collector.collect()
            collector.publish({name: 2 * value for name, value in weights.items()})
            batches.append(collector.collect())
    assert set(batches[0].actions.flat) == {0, 1}
    np.testing.assert_array_equal(batches[0].actions, batches[1].actions)
    np.testing.assert_array_equal(batches[0].extras["logits"], batches[1].extras["logits"])


def cartpoles(count=4):
    return [lambda: gym.make("CartPole-v1", max_episode_steps=11)] * count


FIRST_READY = {"steps": 16, "seed": 0, "policy_in": "caller", "first_ready": True, "num_workers": 2}


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("own_stream", [False, True])
def test_first_ready_keeps_weights_and_extras_on_the_gpu_and_the_learner_cannot_change_them(lag, own_stream):
    def policy_fn(weights):
        assert weights["w"].is_cuda
        output = torch.empty(4, 4, device="cuda")  # reused in each call, as a CUDA graph's is

        def act(observations):
            scaled = torch.mul(
                torch.as_tensor(observations, device="cuda"), weights["w"], out=output[: len(observations)]
            )
            return (scaled[:, 2] > 0).long(), {"nested": (scaled, {"half": scaled.bfloat16()})}

        return act

    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        weights = {"w": torch.ones(4, device="cuda")}
        with envherd.Collector(cartpoles(), policy_fn, weights, lag=lag, **FIRST_READY) as collector:
            for version, rollouts in enumerate([None, None, 3, 5, 3], 1):
                weights["w"].fill_(-1.0)  # the learner is at work
                batch = collector.collect(rollouts=rollouts)
                scaled, rest = batch.extras["nested"]
                assert scaled.is_cuda and rest["half"].dtype == torch.bfloat16
                expected = batch.observations * (batch.weights_versions[..., None] + 1).astype(np.float32)
                np.testing.assert_allclose(scaled.cpu().numpy(), expected, rtol=1e-6)
                np.testing.assert_array_equal(batch.actions, batch.observations[..., 2] > 0)
                collector.publish({"w": weights["w"].fill_(version + 1.0)})


class CountsOnTheGpu:
    def __init__(self, weights):
        self.memory = torch.zeros(4, device="cuda")

    def __call__(self, observations, infos):
        ids = torch.as_tensor(infos["env_id"], device="cuda")
        self.memory[ids[torch.as_tensor(infos["elapsed_step"] == 0, device="cuda")]] = 0
        self.memory[ids] += 1
        return torch.randint(2, (len(ids),), device="cuda"), {"count": self.memory[ids]}


@pytest.mark.parametrize("lag", [0, 1])
def test_first_ready_resumes_with_its_memory_and_its_open_rollouts_on_the_gpu(lag):
    keys = ["env_id", "elapsed_step"]
    options = {"lag": lag, "infos": keys, "policy_infos": keys, "keep": ["memory"], "recover": "replay", **FIRST_READY}
    with envherd.Collector(cartpoles(), CountsOnTheGpu, **options) as collector:
        collector.collect(rollouts=1)
        saved = pickle.dumps(collector.state_dict())
    with envherd.Collector(cartpoles(), CountsOnTheGpu, **options) as collector:
        assert collector.load_state_dict(pickle.loads(saved)).all()
        for _ in range(3):
            batch = collector.collect(rollouts=4)
            assert batch.extras["count"].is_cuda
            np.testing.assert_array_equal(batch.extras["count"].cpu().numpy(), batch.infos["elapsed_step"])
            collector.publish(None)


def test_a_thread_may_not_load_weights_into_the_learners_network_on_the_gpu():
    agent = torch.nn.Linear(4, 2).cuda()
    actor = copy.deepcopy(agent)

    def policy_fn(weights):
        actor.load_state_dict(weights)
        return lambda observations: actor(torch.as_tensor(observations, device="cuda")).argmax(1)

    with envherd.Collector(cartpoles(), policy_fn, agent.state_dict(), lag=1, **FIRST_READY) as collector:
        collector.collect()
        collector.publish(agent.state_dict())
        with pytest.raises(ValueError, match="network of its own"):
            collector.publish(actor.state_dict())


def test_a_suites_policy_may_return_actions_on_the_gpu():
    def returns(device):
        def act(observations, episodes):
            return (torch.as_tensor(observations, device=device)[:, 2] > 0).long()

        report = envherd.evaluate_policy(act, "CartPole-v1", episodes=4, num_envs=2, success=None)
        return list(report.tasks["CartPole-v1"].returns)

    assert returns("cuda") == returns("cpu")


def test_a_pool_takes_and_returns_tensors_on_the_gpu():
    with envherd.Pool(1) as pool:
        result = pool.submit(torch.neg, torch.ones(3, device="cuda")).result()
    assert result.tolist() == [-1, -1, -1]


def test_an_env_under_asyncio_may_use_the_gpu():
    async def play():
        async with envherd.AsyncEnvs(Drifting, num_envs=1) as envs, envs.acquire() as env:
            await env.reset()
            return await env.step(1)

    observation, *_, info = asyncio.run(play())
    assert info["total"].item() == pytest.approx(observation.sum())


@pytest.mark.parametrize("first", ["torch.ones(1, device='cuda')", "torch.cuda.is_available()"])
def test_a_snapshot_is_refused_once_the_driver_has_started(run, first):
    done = run(f"""
        import pickle, threading, gymnasium as gym, torch, envherd
        lock = threading.Lock()

        def make():
            with lock:
                torch.ones(1, device="cuda")
                return gym.make("CartPole-v1")

        with envherd.VectorEnv([make]) as envs:
            print("ran")
        {first}
        try:
            envherd.VectorEnv([make])
        except pickle.PicklingError as error:
            print(error)
    """)
    assert done.stdout.startswith("ran") and "started CUDA" in done.stdout
