"""Assembles recompute.py, the one deliberate second implementation, from the parts in this directory.

To add a part for a result class with `.summary()`, add a file here such as

    from studylib.report.recompute.core import Node, part
    from studylib.report.recompute.effect import effect_summary

    @part("Sweep")  # the type tag
    def sweep_summary(node: Node) -> Node:
        return {"verdicts": [effect_summary(effect)["verdict"] for effect in node["effects"]]}

`node` holds the stored fields as plain dicts and lists. Return all that `.summary()` returns, derived from
the records and never from a "$summary". Call `require` for any other check. Import only the standard library
and, by `from ... import`, other parts. The files are joined into one, so top-level names must be unique.
"""

import re
from functools import cache
from pathlib import Path


@cache
def build_script() -> str:
    here = Path(__file__)
    parts = sorted(here.parent.glob("[a-z]*.py"), key=lambda p: (p.stem != "core", p.stem == "main", p.stem))
    source = "\n\n".join(path.read_text(encoding="utf-8") for path in parts)
    return re.sub(r"^from studylib\S* import (\([^)]*\)|.*)\n", "", source, flags=re.MULTILINE)
