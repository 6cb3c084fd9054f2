import pytest
from support import samples_of

pytest.importorskip("mlagents_envs", reason="needs ML-Agents, and so Python 3.10: run `make test-unity`")


@pytest.mark.parametrize("sample", samples_of("docs/unity.md"), ids=lambda _: "sample")
def test_the_manuals_samples_run(sample, stand_in, tmp_path, run):
    (tmp_path / "builds").mkdir()
    (tmp_path / "builds" / "Walker.x86_64").symlink_to(stand_in.path)
    assert "Traceback" not in run(sample).stderr
    assert len(stand_in.players()) == 8
