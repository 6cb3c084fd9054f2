"""A pytest plugin that runs the front ends' own tests over Ray, by making it the default back end."""

import pytest

from cluster import lab
from envherd._runtime.options import Options

# Tests of what only this machine's own workers do.
LOCAL_ONLY = {
    "test_the_loss_of_the_reaper_is_reported": "looks for the reaper among this process's children",
    "test_publish_does_not_wait_for_an_actor_which_then_reads_the_newest": "signals by a file, which outruns weights",
    "test_tensors_in_infos_stay_tensors": "has no workers",
    "test_a_stored_state_of_format_1_with_settings_opens": "has no workers",
}


def pytest_collection_modifyitems(config, items):
    # A test that starts a program of its own would run it locally, and so show nothing here.
    elsewhere = [item for item in items if "script" in item.fixturenames]
    config.hook.pytest_deselected(items=elsewhere)
    items[:] = [item for item in items if item not in elsewhere]
    for item in items:
        item.add_marker(lab.needs("cluster"))
        if reason := LOCAL_ONLY.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session", autouse=True)
def ray_is_the_default():
    import ray

    parse = Options.parse.__func__

    def parse_for_ray(cls, given, *accepted, **defaults):
        if "backend" not in given and given.get("inherit") != "all":
            # Tests start more workers than there are cores, and several groups at once.
            defaults.update(backend="ray", ray_options={"num_cpus": 0.01})
        return parse(cls, given, *accepted, **defaults)

    with pytest.MonkeyPatch.context() as patch, ray.init():
        patch.setattr(Options, "parse", classmethod(parse_for_ray))
        yield
