"""Rewrites the tables of docs/settings.md from the settings dataclasses.

python -m scripts.write_settings_page
"""

from pathlib import Path

from impala.agents import ALGORITHMS
from impala.experiment.config import SHARED_SECTIONS, Shorthands, settings_for_algorithm
from impala.settings.fields import Setting, settings_of
from impala.settings.flags import describe_default

PAGE = Path(__file__).resolve().parent.parent / "docs/settings.md"
MARK = "<!-- The rest is written by: python -m scripts.write_settings_page -->\n"
FAMILIES = {
    "IMPALA": ["impala"],
    "DQN, Ape-X and R2D2": ["dqn", "ape_x", "r2d2"],
    "Evolution Strategies": ["es"],
}


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def table(title: str, columns: dict[str, dict[str, Setting]]) -> str:
    """One row for each setting, and one column of defaults for each of `columns`."""
    text = f"\n## {title}\n\n" + row("Flag", *columns, "Meaning")
    text += "|---" * (len(columns) + 2) + "|\n"
    for name in dict.fromkeys(name for column in columns.values() for name in column):
        rules = next(column[name] for column in columns.values() if name in column)
        flags = [f"`-{x}`" if len(x) == 1 else f"`--{x}`" for x in rules.aliases]
        marks = " †" * (not rules.inherited) + " ‡" * rules.fixed + " §" * rules.follows_machine
        defaults = [
            "–" if name not in column else describe_default(column[name])
            for column in columns.values()
        ]
        choices = f" One of {', '.join(rules.choices)}." if rules.choices else ""
        text += row(", ".join([f"`--{name}`", *flags]) + marks, *defaults, rules.help + choices)
    return text


def shared_settings_of(name: str) -> str:
    """A sentence on the shared settings that an algorithm fixes or has another default for."""
    algorithm, known = ALGORITHMS[name], settings_for_algorithm(name)
    shared, text = settings_of(*SHARED_SECTIONS), ""
    if defaults := [x for x in algorithm.defaults if x in shared]:
        values = (f"`--{x}` ({describe_default(known[x]) or 'derived'})" for x in defaults)
        text += f" It has its own default for {', '.join(values)}."
    if algorithm.control_defaults:
        text += " In [continuous control](impala.md#continuous-control) many defaults differ."
    if algorithm.fixed:
        text += f" It offers no choice of {', '.join(f'`--{x}`' for x in algorithm.fixed)}."
    return f"\n`-a {name}`:{text}\n" if text else ""


def page() -> str:
    text = PAGE.read_text().partition(MARK)[0] + MARK
    for section in (*SHARED_SECTIONS, Shorthands):
        text += table(str(section.__doc__), {"Default": settings_of(section)})
    for title, names in FAMILIES.items():
        columns = {
            name if len(names) > 1 else "Default": {
                key: rules
                for key, rules in settings_for_algorithm(name).items()
                if key in settings_of(ALGORITHMS[name].config) and key not in ALGORITHMS[name].fixed
            }
            for name in names
        }
        text += table(title, columns) + "".join(map(shared_settings_of, names))
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
