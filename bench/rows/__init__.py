"""Every row, by its name, which is `group/row`. Rows may be added, but never changed or dropped."""

from rows import conditions, costs, cpu_random, cpu_written, indexer, limits, models, specialists, workloads
from rows.row import Rows

# The rows of a suite are in memory together.
SUITES: list[Rows] = [
    specialists.ROWS,
    workloads.ROWS | limits.ROWS,
    cpu_written.ROWS,
    cpu_random.ROWS,
    costs.ROWS,
    workloads.TUNING_ROWS,
    conditions.ROWS,
    models.ROWS,
    indexer.ROWS,
]
ROWS: Rows = {name: build for suite in SUITES for name, build in suite.items()}


def needs_gpu(name: str) -> bool:
    """A row that runs on the CPU says so in its name."""
    return "cpu" not in name
