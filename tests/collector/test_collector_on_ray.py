import pytest
from cluster import lab
from test_collector import assert_same, collected, expected
from test_first_ready import assert_each_env_as_a_plain_loop, make, train

pytestmark = lab.needs("cluster")


@pytest.mark.parametrize("options", [{}, {"lag": 1}, {"policy_in": "caller"}], ids=str)
def test_batches_are_the_same_on_ray(options):
    batches = collected(backend="ray", ray_options={"num_cpus": 0.01}, **options)
    assert_same(batches, expected(options.get("lag", 0)))


@pytest.mark.parametrize("lag", [0, 1])
def test_first_ready_loses_no_step_on_ray(lag):
    with make(backend="ray", ray_options={"num_cpus": 0.01}, lag=lag) as collector:
        batches = train(collector, [None, 2, 2, None])
        assert collector.stats().rows_per_call >= 1
    assert_each_env_as_a_plain_loop(batches)
