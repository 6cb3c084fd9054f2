"""A Python without `os.memfd_create`, such as conda's, loses nothing."""

from marks import linux_only


@linux_only
def test_a_large_array_is_stored_once_and_top_finds_the_job(run):
    run(
        """
        import os
        vars(os).pop("memfd_create", None)
        import json, subprocess, sys, numpy as np, psutil, envherd
        prices = np.ones(1_000_000)
        with envherd.Pool(1) as pool:
            maps = pool.submit(lambda: prices.sum() and psutil.Process().memory_maps()).result()
            assert "/memfd:envherd-captured" in [each.path for each in maps]
            top = "import os; vars(os).pop('memfd_create', None); from envherd._cli import main; main()"
            shown = subprocess.check_output([sys.executable, "-c", top, "top", str(os.getpid()), "--json"])
            assert len(json.loads(shown)["jobs"][0]["workers"]) == 1
        """
    )
