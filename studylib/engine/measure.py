"""One call of `compare`: edits, shams, controls and direct effects, batch by batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
from torch import Tensor

from studylib.engine.edit import Edit, ExternalEdit
from studylib.engine.engine import Engine
from studylib.engine.executor import BatchExecutor, Run
from studylib.engine.external_hooks import UNMATCHED_NOTE, measure_external
from studylib.engine.metrics import MetricFunction
from studylib.engine.plan import Plan, check_job_size, validate_control_count
from studylib.engine.records import RecordBuilder, describe_questions
from studylib.engine.runs import EditMeasurement, create_reducer, measure_runs, prune_runs
from studylib.engine.scheduler import Progress
from studylib.engine.steps import create_control_step, create_edit_step, create_sham_step
from studylib.evidence.effect import Effect
from studylib.evidence.gate import Gate
from studylib.evidence.records import Record
from studylib.models.hook_points import Location
from studylib.models.runner import Tap, to_device
from studylib.models.tokenization import TokenizedPrompt

SHAM_STRIDE = 16  # in float32, one prompt in this many takes the sham for the rest of its batch
SHAM_TOKENS = 8  # and only at its last edited tokens, whose rounding moves the logits most
MAX_RUNS = 2048  # between two copies to the host
MAX_DELTA_BATCHES = 16  # the precomputed changes of this many full batches are held at once


def measure_edits(
    engine: Engine,
    edits: Sequence[Edit],
    prompts: list[TokenizedPrompt],
    controls: int | Sequence[Edit],
    metrics: Mapping[str, MetricFunction],
    gate: Gate,
    seed: int,
    *,
    direct: bool,
) -> list[Effect]:
    given = list(controls) if isinstance(controls, Sequence) else []
    matched_count = 0 if isinstance(controls, Sequence) else validate_control_count(controls)
    check_job_size(len(edits), matched_count + len(given), len(prompts))
    plan, questions = Plan(engine, [*edits, *given], prompts, seed), describe_questions(prompts)
    directions = {edit: plan.draw_control_directions(edit, matched_count) for edit in edits if matched_count}
    component_edits = [
        e for e in edits if not e.receivers and all(g[0].location.sublayer for g in plan.groups[e])
    ]
    direct_edits = {edit for edit in component_edits if direct and plan.has_direct_path(edit)}

    def work(executor: BatchExecutor, progress: Progress) -> list[tuple[Record, ...]]:
        run_count = len(edits) * (1 + matched_count) + len(given)
        measurer = BatchMeasurer(plan, executor, metrics, progress, run_count)
        own_prompts, reducer = executor.batch.prompts, measurer.reducer
        builder = RecordBuilder([questions[t.index] for t in own_prompts], reducer, gate, executor.runner.eps)
        given_controls = [m for chunk in measurer.split(given, 0) for m in measurer.measure_edits(chunk)[1]]
        records = []
        for chunk in measurer.split(edits, matched_count):
            runs, measurements = measurer.measure_edits(chunk, with_shams=True)
            dependent_runs = []  # controls take the edit's norms, so they run after it
            for edit, measurement in zip(chunk, measurements, strict=True):
                dependent_runs += measurer.create_controls(edit, measurement, directions.get(edit, []))
                dependent_runs += [replace(runs[edit], receivers=())] if edit in direct_edits else []
            results = iter(measurer.measure(dependent_runs))
            for edit, measurement in zip(chunk, measurements, strict=True):
                matched = list(islice(results, matched_count))
                direct_readout = next(results).readout if edit in direct_edits else None
                noise, coverage = measurer.get_noise(edit), measurement.compute_coverage(executor.batch)
                records.append(
                    builder.build(measurement, noise, given_controls or matched, direct_readout, coverage)
                )
        return list(zip(*records, strict=True))

    is_opaque = any(isinstance(edit, ExternalEdit) for edit in plan.groups)
    donors = [spec.donors for spec in plan.specs]
    inputs = (
        None if is_opaque else ("compare", edits, given, matched_count, donors, metrics, gate, seed, direct)
    )
    label = edits[0].name[:40] if len(edits) == 1 else f"{len(edits)} edits"
    results = engine.map(work, prompts, label, specs=plan.specs, taps=plan.taps, journal_inputs=inputs)
    by_prompt = {tokens.index: records for tokens, records in results}
    effects = []
    for edit, records in zip(edits, zip(*(by_prompt[t.index] for t in prompts), strict=True), strict=True):
        is_unmatched = not edit.sites and any(r.passed and set(r.control_choices) == {None} for r in records)
        note = UNMATCHED_NOTE if is_unmatched and matched_count else ""
        effects.append(Effect(edit.name, records, gate, edit.is_complete, note))
    return effects


class BatchMeasurer:
    def __init__(
        self,
        plan: Plan,
        executor: BatchExecutor,
        metrics: Mapping[str, MetricFunction],
        progress: Progress,
        run_count: int,
    ) -> None:
        self.plan, self.executor, self.reducer = plan, executor, create_reducer(executor, metrics)
        self._progress, self._run_count, self._done_count = progress, run_count, 0
        self._noise: dict[object, np.ndarray] = {}
        self._stream = [
            Location(Tap(layer, width=plan.model.width)) for layer in range(plan.model.layer_count)
        ]

    def split(self, edits: Sequence[Edit], control_count: int) -> Iterator[list[Edit]]:
        chunk, elements = [], 0
        for edit in edits:
            chunk.append(edit)
            elements += sum(
                len(self.executor.get_nodes(s.spec)) * s.location.width
                for g in self.plan.groups[edit]
                for s in g
            )
            is_full = elements >= MAX_DELTA_BATCHES * self.executor.budget * self.plan.model.width
            if is_full or len(chunk) * (1 + control_count) >= MAX_RUNS:
                yield chunk
                chunk, elements = [], 0
        if chunk:
            yield chunk

    def measure(self, runs: Sequence[Run]) -> list[EditMeasurement]:
        return measure_runs(self.executor, self.reducer, runs, self._advance)

    def _advance(self, run_count: int) -> None:
        run_count = min(run_count, self._run_count - self._done_count)
        self._done_count += run_count
        self._progress(run_count / self._run_count)

    def measure_edits(
        self, edits: Sequence[Edit], *, with_shams: bool = False
    ) -> tuple[dict[Edit, Run], list[EditMeasurement]]:
        """Each built-in edit's run, and every edit's measurement. New shams run in the same passes."""
        executor, plan = self.executor, self.plan
        built_in = [edit for edit in dict.fromkeys(edits) if edit.sites]
        unpruned = [
            Run(
                e.name,
                [create_edit_step(group, executor) for group in plan.groups[e]],
                receivers=plan.receivers[e],
            )
            for e in built_in
        ]
        runs = dict(zip(built_in, prune_runs(executor, self.reducer, unpruned), strict=True))
        results: dict[Edit, EditMeasurement] = {
            e: measure_external(plan.model, executor, self.reducer, e)
            for e in edits
            if isinstance(e, ExternalEdit)
        }
        shams: dict[object, Run] = {}
        for edit in edits if with_shams else ():
            is_silent = edit in runs and not any(len(step.nodes) for step in runs[edit].steps)
            if not is_silent and (key := self._get_sham_key(edit)) not in self._noise and key not in shams:
                shams[key] = self._create_sham(edit, results.get(edit))
        measurements = self.measure([*runs.values(), *shams.values()])
        for key, sham in zip(shams, measurements[len(runs) :], strict=True):
            reach = sham.readout.reach
            self._noise[key] = np.full_like(reach, reach.max()) if executor.is_sparse else reach
        results |= zip(runs, measurements, strict=False)
        return runs, [results[edit] for edit in edits]

    def get_noise(self, edit: Edit) -> np.ndarray:
        return self._noise.get(self._get_sham_key(edit), np.zeros(len(self.executor.batch.prompts)))

    def _get_sham_key(self, edit: Edit) -> object:
        """Edits at the same taps and positions share a sham, such as all heads of a layer."""
        sites = frozenset(
            (site.location.tap, site.spec) for group in self.plan.groups[edit] for site in group
        )
        return (sites, edit.receivers) if sites else edit

    def _create_sham(self, edit: Edit, external: EditMeasurement | None) -> Run:
        executor, batch = self.executor, self.executor.batch
        masks: dict[Location, np.ndarray] = {}
        for site in (site for group in self.plan.groups[edit] for site in group):
            location = replace(site.location, start=0, stop=None)
            masks[location] = masks.get(location, False) | batch.tree.get_mask(executor.get_nodes(site.spec))
        if external:
            pairs = zip(self._stream, external.norms, strict=True)
            masks = {location: batch.tree.get_mask(nodes) for location, (nodes, _) in pairs if len(nodes)}
            masks = masks or {self._stream[-1]: batch.tree.get_mask(batch.scored_nodes)}
        sample = np.ones(len(batch.tree), bool)
        if executor.is_sparse:
            is_edited = np.any(list(masks.values()), axis=0)[batch.owned_nodes]
            sample[:] = False
            for number in np.unique(batch.owners[is_edited])[::SHAM_STRIDE]:
                nodes = batch.owned_nodes[batch.owners == number]
                positions = executor.position[nodes]
                start = np.unique(positions[is_edited[batch.owners == number]])[-SHAM_TOKENS:][0]
                sample[nodes[positions >= start]] = True
        steps = [
            create_sham_step(
                location, np.flatnonzero(mask & sample), executor, self.plan.seed, executor.runner.eps
            )
            for location, mask in masks.items()
        ]
        return Run(f"The sham of {edit}", steps, sample, self.plan.receivers[edit])

    def create_controls(
        self, edit: Edit, measurement: EditMeasurement, directions: Sequence[Tensor]
    ) -> list[Run]:
        """At each location and token, a change of the norm that the edit realised, along another direction."""
        if not directions:
            return []
        locations = [group[0].control_location for group in self.plan.groups[edit]] or self._stream
        runs = [
            Run(f"A control of {edit}", [], None, self.plan.receivers[edit])
            for _ in range(len(directions[0]))
        ]
        for location, (nodes, norms), rows in zip(locations, measurement.norms, directions, strict=True):
            if norms.any():
                values = to_device(norms[norms > 0].astype(np.float32), self.executor.device)
                for run, direction in zip(runs, rows, strict=True):
                    run.steps.append(
                        create_control_step(
                            location, nodes[norms > 0], direction, partial(Tensor.detach, values)
                        )
                    )
        return runs
