"""A refresh judges the files that are new or changed: damage stops it, and a difference is said first."""

import json
import random
import shlex
import tarfile
from unittest import mock

import pytest

from pipeline.build import evidence
from pipeline.errors import GateError
from pipeline.report.terminal import summary
from pipeline.stats import counter
from pipeline.stats.model import Stats
from pipeline.storage.sealed import decode
from tests.support import needs, texts
from tests.support.mill import cli

pytestmark = pytest.mark.long

WORDS = texts.prose()
ERROR_PAGE = "503 Service Unavailable. The server is temporarily unable to service your request."


def pages(count, seed):
    """Passages of English, of 40 to 200 words."""
    rng = random.Random(seed)
    starts = rng.sample(range(len(WORDS) - 200), count)
    return [" ".join(WORDS[start : start + rng.randint(40, 200)]) for start in starts]


def garbled(text):
    return f"{text} café".encode().decode("latin-1")


def about_the_delivery(stats):
    return [item for item in stats["attention"] if item["topic"] in ("loss", "damage", "difference")]


def terminal(mill):
    """The findings as the terminal shows them, each on one line."""
    lines = summary(decode((mill.out / "stats.json").read_bytes(), Stats))
    return [" ".join(finding.split()) for finding in "\n".join(lines).split("\n! ")[1:]]


def stopped(mill, **keys):
    with pytest.raises(GateError) as caught:
        mill.run(**keys)
    return caught.value


@pytest.fixture
def mill(mill):
    mill.keys["workers"] = 1
    return mill


@pytest.fixture
def web(mill):
    """A published corpus of six healthy files."""
    for number in range(6):
        mill.write(f"web/{number}.jsonl", pages(60, number))
    mill.run()
    return mill


# Six bad nights


def test_mojibake_stops_the_run_and_the_work_is_kept(web):
    new = pages(60, 10)
    web.write("web/new.jsonl", [*new[:9], *map(garbled, new[9:])])
    error = stopped(web)
    assert error.exit_code == 6
    assert "In web/new.jsonl, 51 of 60 documents have mojibake or replacement characters (85%, usually 0%)" in str(
        error
    )
    (gate,) = error.gates
    assert (gate.gate, gate.limit, gate.figure, gate.value) == ("gates.max_damaged", 0.25, "mojibake", 0.85)
    assert web.json("manifest")["snapshot"] == 1

    result = web.run(gates__max_damaged=None)
    assert (result.snapshot, result.made) == (2, 0)
    assert result.stats["attention"][0]["topic"] == "damage"
    assert web.run().status == "unchanged"


def test_copies_of_an_error_page_stop_the_run(web):
    web.write("web/new.jsonl", [ERROR_PAGE] * 2000)
    assert "In web/new.jsonl, 2,000 of 2,000 documents are copies of one text" in stopped(web).message


def test_doubled_whitespace_is_said_first_and_fails_the_drift_gate(web):
    web.write("web/new.jsonl", [text.replace(" ", "  ") for text in pages(60, 10)])
    assert {gate.figure for gate in stopped(web, gates__max_drift=0.2).gates} >= {"whitespace_share"}
    (difference,) = web.run().stats["delivery"]["differences"]
    assert difference["deviations"][0] == {"figure": "doubled_spaces", "value": 1, "usual": 0}
    assert difference["risen_tokens"][0]["text"].isspace()
    first = terminal(web)[0]
    assert first.startswith("web/new.jsonl differs from the earlier files: doubled spaces in 100% of the documents")
    assert "The tokens that rose most are" in first


def test_a_third_of_the_files_gone_is_said_before_all_else(web):
    web.write("web/old.jsonl", [*pages(60, 10), "a </s> b"])
    web.run()
    for number in (0, 1):
        (web.corpus / f"web/{number}.jsonl").unlink()
    web.write("web/new.jsonl", [f"<p>{text}</p>" for text in pages(60, 11)])
    findings = [(item["topic"], item["new"]) for item in web.run().stats["attention"]]
    assert findings[:2] == [("loss", True), ("difference", True)]
    assert ("special-tokens", False) in findings[2:]
    assert terminal(web)[0].startswith("The corpus has lost 2 files and 120 documents")
    assert terminal(web)[2].startswith("As before: ")


def test_an_outlier_is_new_on_its_first_night_and_only_then(web):
    def is_new():
        return next(item["new"] for item in web.run().stats["attention"] if item["topic"] == "outliers")

    web.write("web/odd.jsonl", [text.replace(" ", "  ") for text in pages(60, 10)])
    assert is_new()
    web.write("web/next.jsonl", pages(60, 11))
    assert not is_new()


def test_a_file_that_is_cut_to_no_bytes_stops_the_run(web):
    web.write("web/3.jsonl", b"")
    assert "web/3.jsonl is truncated: it had 60 documents, and now has no bytes" in stopped(web).message
    assert web.run(gates__max_damaged=None).documents == 300


@pytest.mark.parametrize("string", ["</s>", "<|endoftext|>", "[INST]"])
def test_leaked_special_strings_are_said_first_and_match_is_not_advised(web, string):
    new = pages(60, 10)
    web.write("web/new.jsonl", [f"{text[:99]}{string}{text[99:]}" for text in new[:6]] + new[6:])
    findings = web.run().stats["attention"]
    assert findings[0]["message"].startswith("web/new.jsonl differs from the earlier files: ")
    assert f"0.1 special-token strings a document, such as {string} (usually 0)" in findings[0]["message"]
    assert not [item for item in findings if "=match" in item["advice"]]


# Their siblings


@pytest.mark.parametrize(
    ("template", "is_advised"), [("<|user|>{}<|/user|>", True), ("{}</s>", True), ("Page</s>{}", False)]
)
def test_match_is_advised_only_for_text_that_looks_rendered(mill, template, is_advised):
    mill.write("a.jsonl", [template.format(text) for text in pages(20, 0)])
    (advice,) = [item["advice"] for item in mill.run().stats["attention"] if item["topic"] == "special-tokens"]
    assert ("encode.special_tokens=match" in advice) == is_advised


@pytest.mark.parametrize("name", ["web/new.jsonl", "web/0.jsonl"], ids=["new", "changed"])
def test_the_command_in_the_message_shows_a_damaged_document(web, name):
    new = pages(900, 10)
    web.write(name, [*new[:500], *map(garbled, new[500:])])
    error = stopped(web, corpus__split_mb=0.1)
    assert error.gates[0].show in error.message
    shown = cli(*shlex.split(error.gates[0].show)[1:], "format=json")
    assert [document["text"] for document in json.loads(shown.stdout)["documents"]] == [garbled(new[500])]


@pytest.mark.parametrize(("damaged", "is_stopped"), [(15, False), (16, True)])
def test_the_limit_may_be_reached_but_not_passed(web, damaged, is_stopped):
    new = pages(60, 10)
    web.write("web/new.jsonl", [f"{text}\ufffd" for text in new[:damaged]] + new[damaged:])
    if is_stopped:
        stopped(web)
    else:
        assert web.run().stats["delivery"]["damage"][0]["damaged"] == 15


def test_small_files_are_judged_together(web):
    for number, text in enumerate([*pages(20, 10), *[ERROR_PAGE] * 20]):
        web.write(f"web/page-{number:02}.txt", text)
    (gate,) = stopped(web).gates
    assert (gate.figure, gate.value, gate.sources[0]) == ("copies", 0.5, "web/page-20.txt")


def test_a_bad_file_is_not_diluted_by_the_good_ones_of_its_night(web):
    web.write("web/good.jsonl", pages(600, 10))
    web.write("web/bad.jsonl", ["Not Found"] * 12)
    assert [gate.sources for gate in stopped(web).gates] == [["web/bad.jsonl"]]


def test_a_member_of_an_archive_is_judged(web):
    member = web.write("../member.jsonl", [ERROR_PAGE] * 30)
    with tarfile.open(web.corpus / "web/new.tar", "w") as archive:
        archive.add(member, "a.jsonl")
    (gate,) = stopped(web).gates
    assert gate.sources == ["web/new.tar/a.jsonl"]
    assert "show.unit=" in gate.show


def test_a_first_build_only_reports(mill):
    mill.write("a.jsonl", list(map(garbled, pages(20, 0))))
    stats = mill.run().stats
    assert stats["attention"][0]["topic"] == "damage"
    assert stats["delivery"]["damage"][0]["show"] == "tokenmill show output.dir=. show.source=a.jsonl show.row=0"


def test_a_rebuild_with_other_settings_still_judges_the_new_files(web):
    web.write("web/new.jsonl", [ERROR_PAGE] * 30)
    error = stopped(web, encode__eos=False, output__rebuild=True)
    assert [gate.sources for gate in error.gates] == [["web/new.jsonl"]]


def test_files_that_were_counted_without_profiles_need_no_new_tokenizing(mill):
    for number in range(4):
        mill.write(f"{number}.jsonl", pages(40, number))
    mill.write("log.jsonl", [ERROR_PAGE] * 40)
    with mock.patch.object(counter, "count_profiles"):
        mill.run()
    mill.write("log.jsonl", [ERROR_PAGE] * 42)
    result = mill.run()
    assert (result.made, about_the_delivery(result.stats)) == (1, [])
    mill.write("new.jsonl", list(map(garbled, pages(40, 10))))
    assert stopped(mill).gates[0].figure == "mojibake"


def test_a_refresh_reads_no_old_part(web):
    old_parts = {part["path"] for part in web.json("manifest")["parts"]}
    web.write("web/new.jsonl", [f"<p>{text}</p>" for text in pages(60, 10)])
    for path in old_parts:
        (web.out / path).write_bytes(bytes((web.out / path).stat().st_size))
    with mock.patch.object(evidence, "read_part", wraps=evidence.read_part) as read_part:
        assert web.run().stats["delivery"]["differences"][0]["risen_tokens"]
    assert old_parts.isdisjoint(call.args[1].path for call in read_part.call_args_list)


# Healthy data


def test_healthy_nights_of_a_young_corpus_raise_no_alarm_and_each_fault_then_does(mill):
    for night in range(12):
        mill.write(f"{night:02}.jsonl", pages(30, night))
        assert about_the_delivery(mill.run(gates__max_drift=0.2).stats) == []
    other_letters = str.maketrans("etaoinshr", "aoeiurlmd")
    faults = {
        "markup": lambda text: f"<div>{text}</div>",
        "doubled_spaces": lambda text: text.replace(" ", "  "),
        "bytes_per_document": lambda text: text[:100],
        "token_mix": lambda text: text.translate(other_letters),
    }
    for figure, spoil in faults.items():
        mill.write(f"{figure}.jsonl", list(map(spoil, pages(30, 99))))
    found = {item["sources"][0]: item["deviations"] for item in mill.run().stats["delivery"]["differences"]}
    for figure in faults:
        assert figure in [deviation["figure"] for deviation in found[f"{figure}.jsonl"]]


def test_damage_that_is_usual_in_a_folder_passes_there_and_nowhere_else(web):
    def scans(seed):
        return [f"{text}\ufffd" if number % 2 else text for number, text in enumerate(pages(60, seed))]

    web.write("scans/0.jsonl", scans(10))
    web.run(gates__max_damaged=None)
    web.write("scans/1.jsonl", scans(11))
    assert about_the_delivery(web.run().stats) == []
    web.write("web/new.jsonl", scans(12))
    stopped(web)


def test_a_changed_file_that_is_mostly_as_before_passes(web):
    web.write("web/log.jsonl", [ERROR_PAGE] * 100)
    web.run(gates__max_damaged=None)
    web.write("web/log.jsonl", [ERROR_PAGE] * 110)
    stats = web.run(gates__max_drift=0.2).stats
    assert (stats["delivery"]["files"], about_the_delivery(stats)) == (1, [])


def test_a_renamed_file_is_neither_delivered_nor_lost(web):
    path = web.write("web/log.jsonl", [ERROR_PAGE] * 100)
    web.run(gates__max_damaged=None)
    path.rename(web.corpus / "moved.jsonl")
    stats = web.run().stats
    assert (stats["delivery"]["files"], about_the_delivery(stats)) == (0, [])


def test_short_lines_may_repeat(web):
    web.write("replies/0.jsonl", ["Thanks!"] * 50 + [text[:50] for text in pages(50, 10)])
    assert web.run().stats["delivery"]["damage"] == []


def test_one_damaged_document_stops_nothing(web):
    web.write("web/note.txt", "caf\ufffd")
    assert about_the_delivery(web.run().stats) == []


def test_a_takedown_is_no_loss(mill):
    mill.write("a.jsonl", "".join(json.dumps({"id": name, "text": name}) + "\n" for name in "abc"))
    mill.run()
    stats = mill.run(corpus__blocklist=mill.write("../blocked.txt", "a\n")).stats
    assert (stats["documents"], about_the_delivery(stats)) == (2, [])


def test_conversations_may_share_a_prompt_but_not_everything(mill):
    def talks(answers):
        start = [{"role": "system", "content": ERROR_PAGE}, {"role": "user", "content": "Go on."}]
        records = [{"messages": [*start, {"role": "assistant", "content": answer}]} for answer in answers]
        return "".join(json.dumps(record) + "\n" for record in records)

    mill.keys |= {"corpus__messages_field": "messages", "tokenizer__path": needs.tokenizer("smollm2")}
    mill.write("0.jsonl", talks(pages(30, 0)))
    mill.run()
    mill.write("1.jsonl", talks(pages(30, 1)))
    assert about_the_delivery(mill.run().stats) == []
    mill.write("leak.jsonl", talks(f"{text}<|eot_id|>" for text in pages(30, 3)))
    assert mill.run().stats["delivery"]["differences"][0]["special_strings"] == ["<|eot_id|>"]
    mill.write("2.jsonl", talks(map(garbled, pages(30, 2))))
    mill.write("3.jsonl", talks(["No."] * 30))
    assert {gate.figure for gate in stopped(mill).gates} == {"mojibake", "copies"}


def test_a_finding_is_new_only_when_its_cases_grow(web):
    def is_new(name, extra):
        web.write(name, [*pages(60, name), *extra])
        return next(item["new"] for item in web.run().stats["attention"] if item["topic"] == "special-tokens")

    assert [is_new("a.jsonl", ["a </s> b"]), is_new("b.jsonl", []), is_new("c.jsonl", ["c </s>."])] == [
        True,
        False,
        True,
    ]
