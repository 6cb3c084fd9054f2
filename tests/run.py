"""Runs each test file in a pytest process of its own, several at a time.

A group of workers looks at all that its program has loaded. In one process for the whole suite, each start would pay
for every library that any test imports, and a test's result could depend on which files had run before it.
"""

import argparse
import collections
import concurrent.futures
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

# Loading the plugins of other installed packages would double the time that pytest takes to start.
PYTEST = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "timeout", "-p", "no:cacheprovider", "-q"]
# A file has no tests if it needs a missing package, or if none has the marks.
PASSING = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def files_in(paths, marks):
    """The longest first, by a guess, so that none is left to run alone at the end."""
    files = [file for path in paths for file in (path.rglob("test_*.py") if path.is_dir() else [path])]
    texts = {file: file.read_text("utf-8") for file in files}
    wholly_slow = {file for file in files if re.search(r"^pytestmark = .*mark\.slow", texts[file], re.M)}
    # To find that it has no test to run, pytest would import a file, and often torch with it.
    if marks == "slow":
        files = [file for file in files if "mark.slow" in texts[file]]
    elif marks == "not slow":
        files = [file for file in files if file not in wholly_slow]
    return sorted(files, key=lambda file: (file in wholly_slow, len(texts[file])), reverse=True)


def run(file, marks):
    command = [*PYTEST, "-m", marks, file]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")


def counts_in(summary):
    return {outcome: int(count) for count, outcome in re.findall(r"(\d+) (passed|failed|skipped|error)", summary)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="test files, or folders of them")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--marks", default="", help="as pytest's -m")
    arguments = parser.parse_args()
    began = time.monotonic()
    totals = collections.Counter()
    failed = []
    threads = concurrent.futures.ThreadPoolExecutor(arguments.jobs)
    try:
        files = {
            threads.submit(run, file, arguments.marks): file for file in files_in(arguments.paths, arguments.marks)
        }
        for future in concurrent.futures.as_completed(files):
            done = future.result()
            *details, summary = done.stdout.splitlines() or [""]
            totals.update(counts_in(summary))
            if done.returncode in PASSING:
                details = [line for line in details if line.startswith("SKIPPED")]
            else:
                failed.append(f"FAILED {files[future]} (exit code {done.returncode})")
            print(*details, f"{files[future]}: {summary}", sep="\n", flush=True)
    finally:
        threads.shutdown(cancel_futures=True)  # after Ctrl-C, no further file starts
    counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(totals.items()))
    print(*failed, f"{counts} in {time.monotonic() - began:.0f}s", sep="\n")
    return 1 if failed or not totals["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
