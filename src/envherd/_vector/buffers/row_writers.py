"""Compiles, for one schema, a function that checks an info and writes its row.

To take an info apart in a loop costs 1.2 microseconds for one number, and 4 with a word beside it. A compiled function
takes a third of that or less. For `{"x": 0.5, "word": "go"}` its source is:

    def write(env, info):
        try:
            if type(info) is not dict: return otherwise(env, info)
            k0, k1, = info
            v0, v1, = info.values()
            if k0 != K0 or type(v0) is not T0 or k1 != K1 or type(v1) not in WORDS: return otherwise(env, info)
            tail = dumps([v1], 5)
            if not 0 < len(tail) <= 64: return otherwise(env, info)
            pack_into(table, env * 72, v0, tail)
        except errors: return otherwise(env, info)
        marks[env] = 1

Keys and types are passed in by name, so nothing of the user's becomes source.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable
from typing import Any

from envherd._runtime.serialization import pickling
from envherd._vector.buffers.schemas import SHORTEST_TAIL, FieldKind, Schema

Write = Callable[[int, Any], None]

_WORDS = frozenset({str, bytes, type(None)})
_GIVE_UP = "return otherwise(env, info)"
_MAX_FIELDS = 200


class _Source:
    def __init__(self, schema: Schema) -> None:
        self._fields = schema.fields
        self._dicts = 0
        self.lines: list[str] = []
        self.names: dict[str, Any] = {}
        self.only_words = True

    def check(self, name: str, sample: dict[Any, Any], number: int = 0) -> None:
        """Add the lines that take apart the dict with this name, and those inside it."""
        places = [place for place, field in enumerate(self._fields) if field.parent == number]
        if not places:
            self.lines.append(f"if {name}: {_GIVE_UP}")
            return
        self.lines.append(f"{' '.join(f'k{place},' for place in places)} = {name}")
        self.lines.append(f"{' '.join(f'v{place},' for place in places)} = {name}.values()")
        pairs = list(zip(places, sample.values(), strict=True))
        self.lines.append(f"if {' or '.join(self._differs(place, value) for place, value in pairs)}: {_GIVE_UP}")
        for place, value in pairs:
            if self._fields[place].form == FieldKind.DICT:
                self._dicts += 1
                self.check(f"v{place}", value, self._dicts)

    def _differs(self, place: int, value: Any) -> str:
        field = self._fields[place]
        self.names[f"K{place}"] = field.key
        self.names[f"T{place}"] = type(value)
        if type(value) in _WORDS:
            return f"k{place} != K{place} or type(v{place}) not in WORDS"
        self.only_words &= field.form != FieldKind.OTHER
        test = f"k{place} != K{place} or type(v{place}) is not T{place}"
        if field.form != FieldKind.ARRAY:
            return test
        self.names[f"D{place}"] = value.dtype
        return f"{test} or v{place}.dtype != D{place} or v{place}.shape != {field.shape}"


def compile_writer(
    schema: Schema, sample: dict[Any, Any], table: memoryview, marks: memoryview, mark: int, otherwise: Write
) -> Write:
    """A function that writes infos like `sample` into `table`, and passes any other on to `otherwise`."""
    fields = schema.fields
    if len(fields) > _MAX_FIELDS or any(field.form == FieldKind.TENSOR for field in fields):
        return otherwise
    source = _Source(schema)
    source.lines.append(f"if type(info) is not dict: {_GIVE_UP}")
    source.check("info", sample)
    values = [
        f"v{place}.tobytes()" if field.form == FieldKind.ARRAY else f"v{place}"
        for place, field in enumerate(fields)
        if field.dtype
    ]
    if room := schema.tail_room:
        others = ", ".join(f"v{place}" for place, field in enumerate(fields) if field.form == FieldKind.OTHER)
        source.lines.append(f"tail = dumps([{others}], 5)" if source.only_words else f"tail = dumps([{others}])")
        # A shorter tail would fit, but other workers would give it another schema.
        source.lines.append(f"if not {0 if room == SHORTEST_TAIL else room // 2} < len(tail) <= {room}: {_GIVE_UP}")
        values.append("tail")
    source.lines.append(f"pack_into(table, env * {schema.row.size}, {', '.join(values)})")
    lines = [
        "def write(env, info):",
        "    try:",
        *(f"        {line}" for line in source.lines),
        f"    except errors: {_GIVE_UP}",
        f"    marks[env] = {mark}",
    ]
    names = {
        **source.names,
        "WORDS": _WORDS,
        "dumps": pickle.dumps if source.only_words else pickling.dumps,
        # Another number of keys, an integer that does not fit, or a value that cannot be pickled.
        "errors": (ValueError, struct.error, pickle.PicklingError),
        "pack_into": schema.row.pack_into,
        "table": table,
        "marks": marks,
        "otherwise": otherwise,
    }
    exec(compile("\n".join(lines), f"{__file__}, compiled", "exec"), names)
    return names["write"]  # type: ignore[no-any-return]
