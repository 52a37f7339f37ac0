"""Generate docs/rules.md, the manual's list of rules, from the rules' docstrings.

Run `make docs`, or `python -m pipeline.validation.page > docs/rules.md`. A test fails if the page is out of date.
"""

from pipeline.validation import RULES
from pipeline.validation.rule import Rule

_INTRODUCTION = """\
# Validation rules

<!-- Generated from pipeline/validation by `make docs`. Edit the rules, not this page. -->

This page lists the defects that tokenmill looks for in a tokenizer. Use it to look up a rule that a finding names.
`tokenmill validate` applies all the rules, and so does every run before it tokenizes:

```sh
tokenmill validate tokenizer.path=HuggingFaceTB/SmolLM2-135M-Instruct
```

```text
...
warning eos-is-end-of-turn (tokenizer_config.json: eos_token)
    The EOS token is '<|im_end|>', which marks the end of a turn in a chat.
    For pretraining, name the token that ends a document, as in 'encode.eos_token=<|endoftext|>'.
...
HuggingFaceTB/SmolLM2-135M-Instruct passes: 0 errors, 3 warnings, 1 note.
```

A finding starts with its severity, the rule's name, and the file and field that have the defect. The next line says
what is wrong, and the last line says what to do about it. There are three severities:

- An **error** means that the token ids would be wrong or ambiguous. It stops a run, with exit code 3.
- A **warning** is a risk for you to weigh. It stops a run only if you give `validate.strict=true`.
- A **note**, printed as `info`, points out a choice that is common and usually deliberate. It never stops a run.

To accept a defect that you know of, name its rule, as in `'validate.ignore=[bytes-dropped,pad-is-eos]'`.

The tables use two marks:

- † marks a rule that cannot be ignored.
- \\* marks a rule that needs a vocabulary. If the tokenizer has none that loads, `validate` lists the rule as skipped.

[Tokenizers](tokenizers.md) explains the terms, such as *role* and *post-processor*.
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
