import pytest
from published_versions import check_kept_versions

from envherd._runtime.options import Options


@pytest.mark.parametrize("options", [Options(), Options().without_processes()], ids=["local", "in this process"])
def test_workers_and_the_caller_read_the_versions_that_are_kept(options):
    check_kept_versions(options)
