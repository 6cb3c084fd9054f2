import pytest
from cluster import lab
from test_collector import assert_same, collected, expected

pytestmark = lab.needs("cluster")


@pytest.mark.parametrize("options", [{}, {"lag": 1}, {"policy_in": "caller"}], ids=str)
def test_batches_are_the_same_on_ray(options):
    batches = collected(backend="ray", ray_options={"num_cpus": 0.01}, **options)
    assert_same(batches, expected(options.get("lag", 0)))
