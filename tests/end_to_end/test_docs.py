"""Each ```python block of the manual runs as a script by itself, and each link leads somewhere."""

import re

import gymnasium as gym
import pytest
from support import ROOT, samples_of

import envherd
from envherd._runtime.system import machine

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDER_PAGES = [ROOT / folder / "README.md" for folder in ("benchmarks", "examples", "tests")]
OPTIONAL = {
    "stable_baselines3": "stable_baselines3|envherd.sb3",
    "torch": "torch",
    "mpe2": "mpe2",
    "cma": r"\bcma\b",
    "pettingzoo": "pettingzoo",
}
# The tests of Ray, of Unity and of an old Python run these pages' samples.
ELSEWHERE = {"cluster.md", "external.md", "unity.md"}
SAMPLES = [
    pytest.param(sample, id=f"{page.name}-{number}")
    for page in PAGES
    if page.name not in ELSEWHERE
    for number, sample in enumerate(samples_of(page), 1)
]


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES)
def test_sample_runs(sample, run):
    for package, pattern in OPTIONAL.items():
        if re.search(f"^(import|from) .*({pattern})", sample, re.M):
            pytest.importorskip(package)
    if "Taxi-v4" in sample and "Taxi-v4" not in gym.registry:
        pytest.skip("this Gymnasium has only Taxi-v3")
    if ".branch(" in sample and not machine.CAN_SNAPSHOT:
        pytest.skip("only Linux can fork an env")
    assert "Traceback" not in run(sample).stderr or "restarting" in sample or "max_restarts" in sample


@pytest.mark.parametrize("page", [*PAGES, *FOLDER_PAGES], ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text("utf-8")):
        file, _, anchor = target.partition("#")
        linked = page.parent / file if file else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings], target


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_sample_escapes_the_tests(page):
    """A `py` block only shows a file of examples/trainers, each of which `make test-trainers` runs."""
    for block in re.findall(r"^```py\n(.*?)^```", page.read_text("utf-8"), re.S | re.M):
        assert re.fullmatch(r'--8<-- "examples/trainers/\w+.py"\n', block)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_manual_lists_every_page():
    listed = re.findall(r": (\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(page.name for page in PAGES[1:])


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.M)
    assert [name for name in envherd.__all__ if f"envherd.{name}" not in listed] == []
