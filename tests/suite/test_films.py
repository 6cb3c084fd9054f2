"""Frames of every form are filmed as they look, and a film that cannot be made costs no episode."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import support
from suite_envs import Walk, act, explode, outcomes, plain_loop

from envherd import evaluate_policy

imageio = pytest.importorskip("imageio.v2")
pytest.importorskip("imageio_ffmpeg")


class Filmed(Walk):
    metadata = {"render_modes": ["rgb_array"], "render_fps": np.int64(10)}

    def __init__(self, draw):
        super().__init__(render_mode="rgb_array")
        self.draw = draw

    def render(self):
        np.random.random()  # the episode draws from this too
        return self.draw(super().render() + 40)


def film(draws, out, **options):
    tasks = {name: functools.partial(Filmed, draw) for name, draw in draws.items()}
    report = evaluate_policy(act, tasks, episodes=1, max_steps=3, videos=1, out=out, num_envs=1, **options)
    assert outcomes(report) == plain_loop(dict.fromkeys(tasks, Walk), [0], max_steps=3)
    return report.tasks


@pytest.mark.slow
def test_frames_keep_their_brightness(tmp_path):
    draws = {
        "batch of one": lambda frame: frame[None],
        "floats to 1": lambda frame: (frame / 255).astype(np.float32),
        "floats to 255": lambda frame: frame.astype(float),
        "int64": lambda frame: frame.astype(np.int64),
        "uint16": lambda frame: frame.astype(np.uint16) * 257,
        "grey": lambda frame: frame[..., :1],
    }
    for name, task in film(draws, tmp_path).items():
        with imageio.get_reader(task.videos[0]) as reader:
            assert reader.get_meta_data()["fps"] == 10
            assert [frame.mean() for frame in reader.iter_data()] == pytest.approx([40, 48, 56, 64], abs=3), name


def test_a_film_that_fails_costs_no_episode(tmp_path, caplog):
    draws = {
        "raises": lambda frame: explode(),
        "no image": lambda frame: None,
        "grows": lambda frame: np.zeros((frame.max(), 32, 3), np.uint8),
        "crashes": lambda frame: support.segfault() if frame.max() > 50 else frame,
    }
    assert not any(task.videos for task in film(draws, tmp_path).values())
    assert all(f"task {name!r} counts, but has no video" in caplog.text for name in draws)
    assert "the simulator is gone" in caplog.text
    assert not list((tmp_path / "videos").iterdir())


def test_an_env_that_cannot_render_is_played_and_named(tmp_path, caplog):
    tasks = {"factory": Walk, "id": gym.envs.registration.EnvSpec("Blind-v0", lambda: Walk())}
    report = evaluate_policy(act, tasks, episodes=1, videos=1, out=tmp_path, num_envs=1)
    assert outcomes(report) == plain_loop(dict.fromkeys(tasks, Walk), [0])
    assert caplog.text.count("its render_mode is None") == 2
