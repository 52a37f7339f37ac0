"""The rules as a page of the manual: `python -m pipeline.rules.page > docs/rules.md`."""

from pipeline.rules import RULES

_HEAD = """\
# Validation rules

<!-- Generated from pipeline/rules by `make docs`. Edit the rules, not this page. -->

`tokenmill validate` runs every rule, and so does every run before it tokenizes. Each finding comes with its remedy.

- An **error** means that ids would be wrong or ambiguous. It stops a run, with exit code 3.
- A **warning** is a risk to weigh. `validate.strict=true` makes it stop a run too.
- **info** is a note on a common, deliberate choice.

`validate.ignore=[rule-name,other-rule]` waives rules, except those marked †. Rules marked \\* need a
vocabulary that loads, and are listed as skipped without one.
"""


def render() -> str:
    lines = [_HEAD]
    for severity, title in (("error", "Errors"), ("warning", "Warnings"), ("info", "Notes")):
        lines += [f"## {title}\n", "| Rule | Defect |", "| --- | --- |"]
        for rule in RULES.values():
            if rule.severity == severity:
                marks = ("" if rule.waivable else " †") + (" \\*" if rule.needs_vocabulary else "")
                cells = (f"`{rule.name}`{marks}", rule.description)
                lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(render(), end="")
