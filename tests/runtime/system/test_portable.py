"""With ENVHERD_PORTABLE, Linux uses nothing that macOS lacks."""

import os

import support
from marks import posix_only

# Run by the caller, the reaper and each worker. psutil has its own code for macOS, so it may read /proc.
LIKE_MACOS = support.program_text(__file__, "like_macos.py")


@posix_only
def test_a_whole_life_without_what_only_linux_has(run, script, tmp_path):
    script(LIKE_MACOS, "site/sitecustomize.py")
    path = os.pathsep.join([str(tmp_path / "site"), os.path.dirname(support.__file__)])
    done = run(
        """
        import os, envherd
        from envs import scripted, zeros
        from support import segfault, start_simulator, wait_until_gone
        os.mkdir("pids")
        on = {"init": lambda: start_simulator("pids"), 1: segfault}
        with envherd.VectorEnv(scripted(2, {0: {"init": on["init"]}, 1: on}), max_restarts=1) as envs:
            envs.reset()
            print(envs.step(zeros(envs))[3], envs.call("run", lambda: hasattr(os, "fork")))
        assert len(os.listdir("pids")) == 2
        wait_until_gone([int(name) for name in os.listdir("pids")])
        """,
        env={**os.environ, "ENVHERD_PORTABLE": "1", "PYTHONPATH": path},
    )
    assert done.stdout == "[False  True] (False, False)\n"
    assert "SIGSEGV" in done.stderr
