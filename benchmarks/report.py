"""Formats results as a Markdown table, and stores them as JSON."""

import json
from itertools import product
from math import inf
from statistics import median
from typing import NamedTuple


def format_header(*, with_target):
    columns = ["Work", "Ours", "Against", "Ratio (range)"]
    if with_target:
        columns.append("Target")
    return f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}"


def _list_rounds(values):
    return list(values) if isinstance(values, list | tuple) else [values]


def _compute_ratio(our_value, baseline_value):
    """Noise can make a baseline's added time negative, which must not count in our favor."""
    return our_value / baseline_value if baseline_value > 0 else inf


class Result(NamedTuple):
    """One row. `our_values` and `baseline_values` are a number, or one for each round."""

    work: str
    unit: str
    our_values: float | list[float]
    baseline: str = ""
    baseline_values: float | list[float] = 0
    at_most: float = 0
    at_least: float = 0

    @property
    def ratios(self):
        """The ratio of each round. A single value is compared with every round."""
        our_rounds = _list_rounds(self.our_values)
        baseline_rounds = _list_rounds(self.baseline_values)
        if len(our_rounds) == 1 or len(baseline_rounds) == 1:
            pairs = product(our_rounds, baseline_rounds)
        else:
            pairs = zip(our_rounds, baseline_rounds, strict=True)
        return [_compute_ratio(*pair) for pair in pairs]

    def format_row(self, *, with_target):
        cells = [self.work, self._format_median(self.our_values), "", ""]
        if self.baseline:
            cells[2:] = self._format_baseline(), self._format_ratio()
        if with_target:
            cells.append(self._format_target())
        return f"| {' | '.join(cells)} |"

    def _format_median(self, values):
        value = median(_list_rounds(values))
        decimal_places = 0 if abs(value) >= 100 else 1
        return f"{value:,.{decimal_places}f}{self.unit}"

    def _format_baseline(self):
        return f"{self.baseline}: {self._format_median(self.baseline_values)}"

    def _format_ratio(self):
        ratios = self.ratios
        if len(ratios) == 1:
            return f"{ratios[0]:.2f}x"
        return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"

    def _format_target(self):
        if self.baseline:
            value, unit = median(self.ratios), "x"
        else:
            value, unit = median(_list_rounds(self.our_values)), self.unit
        if self.at_most:
            return f"at most {self.at_most}{unit}: {'met' if value <= self.at_most else 'MISSED'}"
        if self.at_least:
            outcome = "met" if value >= self.at_least else "MISSED"
            return f"at least {self.at_least}{unit}: {outcome}"
        return ""


def load_results(path):
    """Return the saved results, by part."""
    saved_rows = json.loads(path.read_text())
    return {part: [Result(**row) for row in rows] for part, rows in saved_rows.items()}


def save_results(path, part, results):
    """Replace the results of `part`, and keep the others."""
    saved_rows = json.loads(path.read_text()) if path.exists() else {}
    saved_rows[part] = [result._asdict() for result in results]
    path.write_text(json.dumps(saved_rows, indent=1) + "\n")
