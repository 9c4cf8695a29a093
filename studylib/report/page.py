"""report.html: one self-contained page from a study's directory."""

import base64
import io
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from studylib.evidence import store
from studylib.evidence.circuit import CircuitCheck
from studylib.evidence.curve import Curve
from studylib.evidence.effect import Effect
from studylib.evidence.gate import InvalidIntervention
from studylib.evidence.grid import Grid
from studylib.evidence.ladder import Ladder
from studylib.evidence.subspace import SubspaceCheck
from studylib.report.figures import plot_changes, plot_curve, plot_grid, plot_metrics, plot_reach

SECTIONS = {
    "F": "Findings",
    "P": "Published point values",
    "A": "Arithmetic on published counts",
    "": "Other tests",
}
MAX_LIST_LENGTH = 24  # values shown in a table's cell
MAX_BLOCKS = 4  # more results than this side by side are listed in a table, without plots


def encode_data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def render_figure(figure: Figure) -> dict[str, str]:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return {"src": encode_data_url(buffer.getvalue()), "alt": figure.axes[0].get_title("left")}


def format_cell(value: Any) -> str:
    if isinstance(value, dict) and value.keys() >= {"hits", "n", "lower", "upper"}:
        text = "{hits} of {n} ({lower:.3f} to {upper:.3f})".format(**value)
        if value.get("control_hits") and "p_prompts" in value:
            across = f"{value['p_prompts']:.3g}" if value["p_prompts"] > 1e-9 else "below 1e-9"
            text += f"; p = {value['p_controls']:.3g} across controls, {across} across prompts"
        return text
    if isinstance(value, dict):
        return "; ".join(f"{key} {format_cell(item)}" for key, item in value.items())
    if isinstance(value, list):
        more = f", ... ({len(value)} in all)" if len(value) > MAX_LIST_LENGTH else ""
        return ", ".join(map(format_cell, value[:MAX_LIST_LENGTH])) + more
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def iter_children(node: Any) -> Iterator[tuple[Any, Any]]:
    """What a stored node holds, with the tags of lists and dicts taken off."""
    if isinstance(node, dict) and "$dict" in node:
        pairs = node["$dict"]
    elif isinstance(node, dict) and "$list" not in node:
        pairs = [(key, child) for key, child in node.items() if not key.startswith("$")]
    else:
        pairs = enumerate(node["$list"] if isinstance(node, dict) else node)
    return (
        (format_cell(key), child.get("$list", child) if isinstance(child, dict) else child)
        for key, child in pairs
    )


def contains_results(node: Any) -> bool:
    if isinstance(node, dict) and node.keys() & {"$summary", "$curves", "records"}:
        return True
    return isinstance(node, dict | list) and any(contains_results(child) for _, child in iter_children(node))


@dataclass
class Contents:
    """What the page shows of one stored result."""

    name: str
    blocks: list[dict[str, Any]] = field(default_factory=list)
    collapsed: list[tuple[str, Effect]] = field(default_factory=list)  # behind a curve, or one of many
    listed: list[dict[str, Any]] = field(default_factory=list)  # one of many, other than an effect
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def add(self, node: Any, where: str, under_curve: bool = False, is_many: bool = False) -> None:
        if not contains_results(node):
            self.show(where, {"value": strip_tags(node)})
            return
        tags = node if isinstance(node, dict) else {}
        inside = dict(iter_children(node))
        records = inside.get("records")
        if isinstance(records, list) and records and all(isinstance(r, dict) and "id" in r for r in records):
            self.tables[where] = inside.pop("records")
        result = store.decode(node) if ":" not in tags.get("$type", ":") else None
        if isinstance(result, Effect):
            if under_curve or is_many:
                self.collapsed.append((where, result))
            else:
                self.show_effect(where, result)
            return
        values = {key: strip_tags(child) for key, child in inside.items() if not contains_results(child)}
        summary = tags.get("$summary", {})
        curves = [plot_curve(Curve(**curve)) for curve in tags.get("$curves", ())]
        curves += [plot_grid(result)] if isinstance(result, Grid) else []
        facts = values | (summary if isinstance(summary, dict) else {"summary": summary})
        if curves or not (under_curve or is_many):
            self.show(where, facts, curves)
        elif facts and not under_curve:
            brief = {key: value for key, value in facts.items() if not isinstance(value, list)}
            self.listed.append({"where": where, "facts": format_cell(brief)})
        if isinstance(result, Ladder | Grid | CircuitCheck | SubspaceCheck):
            self.blocks[-1]["text"] = repr(result)
        if isinstance(result, Ladder):
            chosen = result.chosen.held_out.target
            self.show_effect(f"{where}: {result.chosen.name}, held out", chosen)
            self.blocks[-1]["prompts"] = f"{where}/rungs/{result.rungs.index(result.chosen)}/held_out/target"
        under_curve |= bool(curves)
        is_many |= len(inside) - len(values) > MAX_BLOCKS and "$type" not in tags
        for key, child in inside.items():
            if key not in values:
                self.add(child, f"{where}/{key}", under_curve, is_many)

    def show(self, where: str, facts: dict[str, Any], figures: Any = (), **more: Any) -> None:
        if facts or figures:
            cells = {key.replace("_", " "): format_cell(value) for key, value in facts.items()}
            images = list(map(render_figure, figures))
            self.blocks.append({"where": where, "prompts": where, "facts": cells, "figures": images, **more})

    def show_effect(self, where: str, effect: Effect) -> None:
        figures = [plot_metrics(effect)] if effect.metrics and effect.verdict != "no-op" else []
        if "margin" in effect.metrics and any(r.reach for r in effect.records):
            figures.append(plot_reach(effect))
        with suppress(InvalidIntervention):
            figures.append(plot_changes(effect))
        facts = {"edit": effect.edit, "prompts": ", ".join(f"{n} {s}" for s, n in effect.counts.items() if n)}
        if effect.family_size > 1:
            facts["family"] = f"one of {effect.family_size} edits; its verdicts are unadjusted"
        summary = effect.summary()
        hidden = {"verdict", "counts", "metrics", "margin_shift"}
        keys = sorted(summary.keys() - hidden, key=lambda key: (key.startswith("ungated"), key))
        self.show(where, facts | {key: summary[key] for key in keys}, figures, effect=effect)


def strip_tags(node: Any) -> Any:
    """A stored node with no tags."""
    if not isinstance(node, dict | list):
        return node
    items = {key: strip_tags(child) for key, child in iter_children(node)}
    return list(items.values()) if isinstance(node, list) or "$list" in node else items


def flatten_record(record: dict[str, Any]) -> dict[str, Any]:
    """A stored record with two columns for each metric, and without the answer fields if it has no choices."""
    unused = ("answer", "clean_choice", "edited_choice") if record.get("choices") == [] else ()
    metrics = strip_tags(record["metrics"]) if "clean_choice" in record and "metrics" in record else {}
    values = {f"{name} ({kind})": metrics[name][kind] for name in metrics for kind in ("clean", "edited")}
    return {key: value for key, value in record.items() if key not in unused} | values


def build_viewer_data(tables: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """The prompt tables for the page's script. A string is given once, and cells hold [its index]."""
    strings: dict[str, int] = {}

    def pack(record: dict[str, Any], column: str) -> Any:
        value = record.get(column)
        if column in ("answer", "choice", "clean_choice", "edited_choice") and record.get("choices"):
            value = record["choices"][value]
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
            return float(f"{value:.4g}") if isinstance(value, float) else value
        return [strings.setdefault(format_cell(value), len(strings))]

    sets = []
    for where, table in tables.items():
        records = list(map(flatten_record, table))
        columns = [
            key
            for key, value in records[0].items()
            if key != "$type"
            and not isinstance(value, list | dict)
            and any(r.get(key) is not None for r in records)
        ]
        columns.sort(key=lambda column: (column == "cluster", column != "id" and not column.endswith("text")))
        sets.append(
            {"name": where, "columns": columns, "rows": [[pack(r, c) for c in columns] for r in records]}
        )
    return {"sets": sets, "strings": list(strings)}


def write_report(folder: str | Path) -> Path:
    """Builds report.html from the study.json, records and PNG figures in the directory `folder`."""
    directory = Path(folder)
    study = json.loads((directory / "study.json").read_bytes())
    results = [Contents(name) for name in study["results"]]
    for result in results:
        result.add(store.read(directory / "records" / f"{result.name}.json"), result.name)
    sections: dict[str, list[Any]] = {title: [] for title in SECTIONS.values()}
    for row in study["claims"]:
        sections[next(title for kind, title in SECTIONS.items() if kind in row["kind"])].append(row)
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["cell"] = format_cell
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template("page.html").render(
        study=study,
        sections=sections,
        results=results,
        verdicts=[block for result in results for block in result.blocks if "effect" in block],
        figures={
            n: encode_data_url((directory / n).read_bytes())
            for n in study["files"]
            if n.lower().endswith(".png")
        },
        viewer=build_viewer_data(
            {where: table for result in results for where, table in result.tables.items()}
        ),
    )
    store.write_text(directory / "report.html", page)
    return directory / "report.html"
