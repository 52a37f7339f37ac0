"""Run the rules on a tokenizer, and collect the result.

Every rule runs even after another has found an error, so that the user can correct everything in one go. A rule that
has to encode text is skipped if the tokenizer cannot. The result lists it, so that silence is not taken for a pass.

The structs here are stored as an output's validation.json, so the names of their fields are part of the format.
"""

import difflib
from collections import Counter

import msgspec

from pipeline.config import ValidateConfig
from pipeline.errors import ConfigError, plural
from pipeline.validation.rule import RULES, Problem, Rule, Severity, Subject
from pipeline.version import FORMAT_VERSION

# The order in which findings are listed.
_MOST_SEVERE_FIRST = ("error", "warning", "info")


class Finding(msgspec.Struct, frozen=True):
    """One defect, as the user sees it. `key` is the field of `file` that has it, and may be empty."""

    rule: str
    severity: Severity
    file: str
    key: str
    message: str
    remedy: str

    def __str__(self) -> str:
        location = f"{self.file}: {self.key}" if self.key else self.file
        return f"{self.severity} {self.rule} ({location})\n    {self.message}\n    {self.remedy}"


class Skipped(msgspec.Struct, frozen=True):
    """A rule that could not run. `reason` completes the sentence "It was skipped, because ..."."""

    rule: str
    reason: str


class Validation(msgspec.Struct, frozen=True, kw_only=True):
    """The result of validating one tokenizer."""

    format_version: int = FORMAT_VERSION
    tokenizer: str
    ok: bool  # whether a run may go on
    roles: dict[str, str]  # the token of each role
    findings: list[Finding]
    skipped: list[Skipped]
    ignored: list[str]  # the rules that the user waived

    def tally(self) -> str:
        """Return the numbers of findings in words, such as "0 errors, 1 warning, 2 notes"."""
        counts = Counter(finding.severity for finding in self.findings)
        parts = [plural(counts["error"], "error"), plural(counts["warning"], "warning"), plural(counts["info"], "note")]
        return ", ".join(parts)


def check_tokenizer(subject: Subject, options: ValidateConfig) -> Validation:
    """Run every rule that is not waived. A defect never raises an error here: it makes the result's `ok` false."""
    _check_waivers(options.ignore)
    findings = []
    skipped = []
    for rule in RULES.values():
        if rule.name in options.ignore:
            continue
        if reason := _reason_to_skip(rule, subject):
            skipped.append(Skipped(rule.name, reason))
            continue
        findings += [_finding(rule, problem, subject) for problem in rule.check(subject)]

    failing = ("error", "warning") if options.strict else ("error",)
    return Validation(
        tokenizer=subject.spec.files.origin,
        ok=not any(finding.severity in failing for finding in findings),
        roles={name: role.token for name, role in subject.spec.roles.items()},
        findings=sorted(findings, key=lambda finding: _MOST_SEVERE_FIRST.index(finding.severity)),
        skipped=skipped,
        ignored=sorted(options.ignore),
    )


def _check_waivers(names: list[str]) -> None:
    for name in names:
        if name not in RULES:
            (nearest,) = difflib.get_close_matches(name, RULES, n=1, cutoff=0)
            raise ConfigError(f"validate.ignore names {name}, which is not a rule.", f"The nearest rule is {nearest}.")
        if not RULES[name].waivable:
            raise ConfigError(
                f"The rule {name} cannot be waived, because a tokenizer with that defect cannot give correct ids.",
                f"Take it out of validate.ignore. {RULES[name].remedy}",
            )


def _reason_to_skip(rule: Rule, subject: Subject) -> str | None:
    if not rule.needs_vocabulary or subject.spec.can_encode:
        return None
    if subject.spec.has_vocabulary:
        return "the tokenizer does not load"
    return "there is no vocabulary yet" if subject.awaits_vocabulary else "there is no readable vocabulary"


def _finding(rule: Rule, problem: Problem, subject: Subject) -> Finding:
    return Finding(
        rule=rule.name,
        severity=problem.severity or rule.severity,
        file=subject.spec.files.name(problem.kind),
        key=problem.key,
        message=problem.message,
        remedy=problem.remedy or rule.remedy,
    )
