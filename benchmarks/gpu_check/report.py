"""The report is one short page of Markdown: the machine, each step's result, and the ratios."""

import json
from collections import Counter
from pathlib import Path

from benchmarks.gpu_check.outcomes import Outcome

_UNFINISHED = Outcome("failed", "The check was stopped before this step ended.")


class Report:
    def __init__(self, path, description, machine, steps):
        """`description` holds the machine's facts by their titles, and `machine` is the probe's outcome."""
        self.path, self.description, self.notes = path, description, []
        self.outcomes = {"machine": machine} | {step.name: _UNFINISHED for step in steps}
        self._commands = {step.name: " ".join(step.arguments) for step in steps if step.kind == "benchmark"}

    def add(self, step, outcome):
        self.outcomes[step.name] = outcome
        self.save()

    def save(self):
        self.path.write_text(self.text(), encoding="utf-8")

    def exit_status(self):
        statuses = {outcome.status for outcome in self.outcomes.values()}
        return 1 if "failed" in statuses else 3 if "skipped" in statuses else 0

    def text(self):
        verdict = {0: "passed", 1: "FAILED", 3: "INCOMPLETE"}[self.exit_status()]
        counts = Counter(outcome.status for outcome in self.outcomes.values())
        results = [
            (name, one.status, "" if one.seconds is None else f"{one.seconds:.0f}", one.summary)
            for name, one in self.outcomes.items()
        ]
        sections = [
            f"# Embodia's GPU check: {verdict}",
            "Steps: " + ", ".join(f"{count} {status}" for status, count in counts.items()) + ".",
            *self.notes,
            "\n".join(f"- {title}: {fact}" for title, fact in self.description.items()),
            _table(("Step", "Result", "Seconds", "Notes"), results),
            _table(("Step", "Ratios", "Other figures", "Command"), list(self._figures())),
            *(
                f"## {name}\n\n````\n" + "\n".join(outcome.details) + "\n````"
                for name, outcome in self.outcomes.items()
                if outcome.details
            ),
        ]
        text = "\n\n".join(filter(None, sections)) + "\n"
        # The report is meant for a public bug, and tracebacks would give away the user's name.
        return text.replace(f"{Path.home()}/", "~/")

    def _figures(self):
        for name, command in self._commands.items():
            if figures := dict(self.outcomes[name].figures):
                ratios = figures.pop("ratios", {})
                yield name, _pairs(ratios) or "none", _pairs(figures), f"`python {command}`"


def _pairs(figures):
    return ", ".join(
        f"{name} {f'{value:.4g}' if isinstance(value, float) else json.dumps(value)}"
        for name, value in figures.items()
    )


def _table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows] if rows else []
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
