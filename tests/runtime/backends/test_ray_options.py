"""Mistakes in the Ray back end's options. None of these starts Ray."""

import sys

import pytest

import envherd
from envherd._runtime.backends.ray.settings import RayOptions


def test_an_unknown_back_end():
    with pytest.raises(ValueError, match="backend must be 'local' or 'ray', got 'Ray'"):
        envherd.make_vec("CartPole-v1", 1, backend="Ray")


def test_ray_options_are_not_ignored_without_ray():
    with pytest.raises(ValueError, match="pass backend='ray' too"):
        envherd.make_vec("CartPole-v1", 1, ray_options={"num_gpus": 1})


def test_without_ray_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "envherd._runtime.backends.ray.backend", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "envherd\[ray\]"'):
        envherd.make_vec("CartPole-v1", 1, backend="ray")


@pytest.mark.parametrize(
    ("given", "kind", "words"),
    [
        (4, TypeError, "must be a mapping"),
        ({"num_gpu": 1}, TypeError, "Did you mean 'num_gpus'"),
        ({"num_cpus": "2"}, TypeError, "must be a number"),
        ({"num_cpus": 0}, ValueError, "at least 0.001"),
        ({"num_gpus": 1.5}, ValueError, "whole number"),
        ({"node_timeout": float("nan")}, ValueError, "finite"),
        ({"resources": ["robot"]}, TypeError, "must be a mapping"),
        ({"resources": {"GPU": 1}}, ValueError, "'num_gpus'"),
        ({"resources": {"robot": -1}}, ValueError, r"\['robot'\] must be at least 0"),
    ],
)
def test_bad_ray_options(given, kind, words):
    with pytest.raises(kind, match=words):
        RayOptions.parse(given)
