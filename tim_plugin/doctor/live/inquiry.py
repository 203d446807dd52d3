"""One live diagnosis, from some rows and the two sides to what a capture stores."""

import time

import numpy as np

from tim_plugin.data.diagnoses import LiveDiagnosis, Part
from tim_plugin.data.findings import Finding
from tim_plugin.doctor.live.causes import Causes
from tim_plugin.doctor.live.experiments import Case, Experiments
from tim_plugin.doctor.live.sides import EngineSide, TrainerSide
from tim_plugin.doctor.live.split import split
from tim_plugin.doctor.live.suspects import differing
from tim_plugin.doctor.rows import Row
from tim_plugin.doctor.survey import step_of

Columns = dict[Row, dict[str, list[float | None]]]


def inquire(case: Case, engine: EngineSide, trainer: TrainerSide, seconds: float) -> tuple[LiveDiagnosis, Columns]:
    """Also returns each row's log-probs in each experiment. What fails or runs out of time is listed as untested."""
    started, experiments = time.perf_counter(), Experiments(case, engine, trainer, seconds)
    experiments.run()
    findings: list[Finding] = []
    parts: list[Part] = []
    k3 = case.k3
    if "training" in experiments.columns and experiments.table.finite.all():
        causes = Causes(experiments)
        findings = causes.find()
        k3, parts = split(experiments, findings, causes.sampler_shift)
    table, settings = experiments.table, differing(experiments.case.declared, experiments.settings)
    diagnosis = LiveDiagnosis(
        step_of(table.rows[0]),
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
    columns: Columns = {row: {} for row in table.rows}
    for name, values in experiments.columns.items():
        for index, row in enumerate(table.rows):
            own = dict(zip(table.position[table.row == index].tolist(), values[table.row == index], strict=True))
            found = (own.get(position, np.nan) for position in range(len(row.mask)))
            columns[row][name] = [float(each) if np.isfinite(each) else None for each in found]
    return diagnosis, columns
