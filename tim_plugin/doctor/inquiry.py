"""One live diagnosis, from some rows and the two sides to what a capture stores."""

import time

import numpy as np

from tim_plugin.data.diagnoses import LiveDiagnosis, Part
from tim_plugin.data.findings import Incident
from tim_plugin.doctor.evidence.live import LiveEvidence
from tim_plugin.doctor.judge import Evidence, judge
from tim_plugin.doctor.live.experiments import Case, Experiments
from tim_plugin.doctor.live.settings import differing
from tim_plugin.doctor.live.sides import EngineSide, TrainerSide
from tim_plugin.doctor.live.split import split
from tim_plugin.doctor.rows import Row

Columns = dict[Row, dict[str, list[float | None]]]
# The shares of fewer tokens' k3 are those of one or two of them.
_SPLIT_TOKENS = 32


def inquire(case: Case, engine: EngineSide, trainer: TrainerSide, seconds: float) -> tuple[LiveDiagnosis, Columns]:
    """Also returns each row's log-probs in each experiment. What fails or runs out of time is listed as untested."""
    started = time.perf_counter()
    experiments = Experiments(case, engine, trainer, seconds)
    experiments.run()
    table = experiments.table
    row = table.rows[0]
    if row.sync_fault:
        incidents = [Incident(row.sync_fault, row.step_key, row.step_key)]
    else:
        incidents = []
    if "training" in experiments.columns and table.finite.all():
        live = LiveEvidence(experiments)
    else:
        live = None
    findings = judge(Evidence(row.info, incidents=incidents, experiment=live.gather() if live else None))
    k3 = case.k3
    parts: list[Part] = []
    if live and live.has_reference:
        k3, parts = split(experiments, findings, live.sampler_shift)
    if parts and len(table) < _SPLIT_TOKENS:
        parts = []
        experiments.untested.append(f"where the gap comes from: {len(table)} tokens are too few")
    settings = differing(experiments.case.declared, experiments.settings)
    diagnosis = LiveDiagnosis(
        row.step_key,
        k3 or 0.0,
        findings,
        parts,
        experiments.location,
        {key: (str(declared), str(ours), str(theirs)) for key, (declared, ours, theirs) in settings.items()},
        experiments.untested,
        len(table.rows),
        len(table),
        time.perf_counter() - started,
    )
    return diagnosis, _by_row(experiments)


def _by_row(experiments: Experiments) -> Columns:
    table = experiments.table
    columns: Columns = {row: {} for row in table.rows}
    for name, values in experiments.columns.items():
        for index, row in enumerate(table.rows):
            spread = np.full(len(row.mask), np.nan)
            spread[table.position[table.row == index]] = values[table.row == index]
            columns[row][name] = [value if np.isfinite(value) else None for value in spread.tolist()]
    return columns
