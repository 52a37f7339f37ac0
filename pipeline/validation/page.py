"""Generate docs/rules.md, the manual's list of rules, from the rules' docstrings.

Run `make docs`, or `python -m pipeline.validation.page > docs/rules.md`. A test fails if the page is out of date.
"""

from pipeline.validation import RULES
from pipeline.validation.rule import Rule

_INTRODUCTION = """\
# Validation rules

<!-- Generated from pipeline/validation by `make docs`. Edit the rules, not this page. -->

`tokenmill validate` runs every rule, and so does every run before it tokenizes. Each finding comes with its remedy.

- An **error** means that ids would be wrong or ambiguous. It stops a run, with exit code 3.
- A **warning** is a risk to weigh. `validate.strict=true` makes it stop a run too.
- **info** is a note on a common, deliberate choice.

`validate.ignore=[rule-name,other-rule]` waives rules, except those marked †. Rules marked \\* need a
vocabulary that loads, and are listed as skipped without one.
"""
# The page has a section for each severity.
_SECTION_TITLES = {"error": "Errors", "warning": "Warnings", "info": "Notes"}


def render() -> str:
    """Return the page as Markdown."""
    lines = [_INTRODUCTION]
    for severity, title in _SECTION_TITLES.items():
        lines += [f"## {title}\n", "| Rule | Defect |", "| --- | --- |"]
        lines += [_table_row(rule) for rule in RULES.values() if rule.severity == severity]
        lines.append("")
    return "\n".join(lines)


def _table_row(rule: Rule) -> str:
    name = f"`{rule.name}`"
    if not rule.waivable:
        name += " †"
    if rule.needs_vocabulary:
        name += " \\*"
    description = rule.description.replace("|", "\\|")  # a bare bar, as in <|pad|>, would end the cell
    return f"| {name} | {description} |"


if __name__ == "__main__":
    print(render(), end="")
