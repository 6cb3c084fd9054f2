"""What a function assigns is read alike from every Python's bytecode."""

import pytest

from envherd._runtime.worker.inherit.ownership import effects


@pytest.mark.parametrize("padding", [0, 300], ids=["few names", "more names than fit in a byte"])
def test_what_is_passed_and_what_is_raised(padding):
    space = {}
    reads = "; ".join(f"self.other{number}" for number in range(padding))
    exec(
        f"""def configure(self, rate, table):
    global level, started
    {reads}
    level = rate
    started = True
    self.rate = rate
    self.count = 5
    self.open = True
    self.closed = False
    table["scale"] = rate
    table["ready"] = True
""",
        space,
    )
    found = effects(space["configure"].__code__)
    assert found.passed == {"level", "rate", "scale"}
    assert found.raised == {"started", "count", "open", "ready"}
