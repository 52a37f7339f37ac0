"""Tokenizer validation: run every rule, and report all that they find."""

import difflib

import msgspec

from pipeline.config import ValidateConfig
from pipeline.errors import ConfigError, plural
from pipeline.rules import behaviour, chat, files, ids, roles  # noqa: F401 (importing registers them)
from pipeline.rules.rule import RULES, Rule, Severity, Subject
from pipeline.version import FORMAT_VERSION

__all__ = ["RULES", "Finding", "Subject", "Validation", "check_tokenizer"]
_ORDER = ("error", "warning", "info")


class Finding(msgspec.Struct, frozen=True):
    rule: str
    severity: Severity
    file: str
    key: str
    message: str
    remedy: str

    def __str__(self) -> str:
        place = f"{self.file}: {self.key}" if self.key else self.file
        return f"{self.severity} {self.rule} ({place})\n    {self.message}\n    {self.remedy}"


class Skipped(msgspec.Struct, frozen=True):
    rule: str
    reason: str


class Validation(msgspec.Struct, frozen=True, kw_only=True):
    """The content of validation.json."""

    format_version: int = FORMAT_VERSION
    tokenizer: str
    ok: bool
    roles: dict[str, str]
    findings: list[Finding]
    skipped: list[Skipped]
    ignored: list[str]

    def tally(self) -> str:
        errors, warnings, notes = (sum(f.severity == level for f in self.findings) for level in _ORDER)
        return f"{plural(errors, 'error')}, {plural(warnings, 'warning')}, {plural(notes, 'note')}"


def check_tokenizer(subject: Subject, options: ValidateConfig) -> Validation:
    spec = subject.spec
    _check_waivers(options.ignore)
    findings = []
    skipped = []
    for rule in RULES.values():
        if rule.name in options.ignore:
            continue
        if reason := _obstacle(rule, subject):
            skipped.append(Skipped(rule.name, reason))
            continue
        findings += [
            Finding(
                rule.name,
                p.severity or rule.severity,
                spec.files.name(p.kind),
                p.key,
                p.message,
                p.remedy or rule.remedy,
            )
            for p in rule.check(subject)
        ]
    failing = _ORDER[:2] if options.strict else _ORDER[:1]
    return Validation(
        tokenizer=spec.files.origin,
        ok=not any(finding.severity in failing for finding in findings),
        roles={name: role.token for name, role in spec.roles.items()},
        findings=sorted(findings, key=lambda finding: _ORDER.index(finding.severity)),
        skipped=skipped,
        ignored=sorted(options.ignore),
    )


def _obstacle(rule: Rule, subject: Subject) -> str | None:
    if not rule.needs_vocabulary:
        return None
    if not subject.spec.has_vocabulary:
        return "there is no vocabulary yet" if subject.awaits_vocabulary else "there is no readable vocabulary"
    return "the tokenizer does not load" if isinstance(subject.spec.loaded, str) else None


def _check_waivers(names: list[str]) -> None:
    for name in names:
        if name not in RULES:
            nearest = difflib.get_close_matches(name, RULES, n=1, cutoff=0)[0]
            raise ConfigError(f"validate.ignore names no rule: {name}.", f"The nearest rule is {nearest}.")
        if not RULES[name].waivable:
            raise ConfigError(f"{name} cannot be waived: no exact ids exist with it.", RULES[name].remedy)
