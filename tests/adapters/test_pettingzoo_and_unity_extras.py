import pytest

HIDE = """
    import sys

    sys.modules.update(dict.fromkeys(["pettingzoo", "mlagents_envs", "mlagents"]))
"""


@pytest.mark.parametrize("name", ["pettingzoo", "unity"])
def test_an_import_says_what_to_install(run, name):
    done = run(f"{HIDE}    import envherd.{name}", code=1)
    assert done.stderr.splitlines()[-1].endswith(f'Install it with: pip install "envherd[{name}]"')


def test_unity_learn_says_what_to_install(run):
    done = run(f"{HIDE}    from envherd._cli import main; main()", "unity-learn", "config.yaml", "--num-envs=4", code=1)
    assert 'pip install "envherd[unity-learn]"' in done.stderr
    assert "Python 3.10" in done.stderr and "Traceback" not in done.stderr
