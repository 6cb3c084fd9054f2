"""The script that a clean interpreter runs: take on the caller's import path, then call a module's `main`."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys

_VARIABLE = "ENVHERD_IMPORT_PATH"  # `IMPORTS_VARIABLE`, which cannot be imported yet


class _StrayFinder:
    """Finds packages where the caller found them, although `sys.path` does not lead there."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self._files[name]) if name in self._files else None


if __name__ == "__main__":
    sys.path[:], _strays, _place, _added = json.loads(os.environ[_VARIABLE])
    sys.path[_place:_place] = _added
    sys.meta_path.insert(0, _StrayFinder(_strays))
    importlib.import_module(sys.argv[1]).main(*sys.argv[2:])
