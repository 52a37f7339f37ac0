"""`metrics.file` tells Prometheus how every run has ended."""

import os
import re
import signal
import time

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from pipeline.errors import ConfigError, CorpusError
from tests.support import texts
from tests.support.mill import until
from tests.support.needs import ROOT
from tests.support.nights import garbled, good_nights, pages, stopped

pytestmark = pytest.mark.long


@pytest.fixture
def mill(mill):
    mill.keys["metrics__file"] = mill.folder / "metrics/tokenmill.prom"
    return mill


def samples(mill):
    families = list(text_string_to_metric_families(mill.keys["metrics__file"].read_text()))
    assert {family.type for family in families} == {"gauge"}
    return [sample for family in families for sample in family.samples]


def metrics(mill):
    return {sample.name.removeprefix("tokenmill_"): sample.value for sample in samples(mill)}


def test_a_good_a_stopped_and_an_unchanged_night(mill):
    good_nights(mill, 1)
    mill.write("night-2.jsonl", [*pages(2), "a </s> b"])
    started = time.time()
    stats = mill.run().stats
    good = metrics(mill)
    assert (good["exit_code"], good["snapshot"], good["documents"], good["delivery_documents"]) == (0, 2, 61, 31)
    assert good["tokens"] == sum(row["length"] for row in mill.rows())
    assert good["bytes_per_token"] == stats["bytes_per_token"]
    assert good["whitespace_share"] == stats["whitespace"]["share"]
    assert good["new_findings"] == sum(finding["new"] for finding in stats["attention"]) > 0
    assert started <= good["last_run_timestamp_seconds"] <= time.time() + 0.001

    bad = mill.write("bad.jsonl", garbled(3))
    stopped(mill)
    failed = metrics(mill)
    assert (failed["exit_code"], failed["documents"], failed["delivery_documents"]) == (6, 61, 30)
    assert failed["new_findings"] > 0

    bad.unlink()
    mill.tokenize()
    unchanged = metrics(mill)
    assert (unchanged["exit_code"], unchanged["documents"], unchanged["new_findings"]) == (0, 61, 0)
    assert "delivery_documents" not in unchanged


def test_a_run_that_fails_before_it_has_an_output(mill):
    with pytest.raises(CorpusError):
        mill.run()
    assert (metrics(mill)["exit_code"], metrics(mill)["documents"]) == (4, 0)
    assert not mill.out.exists()
    with pytest.raises(ConfigError):
        mill.run(workers=0)
    assert metrics(mill)["exit_code"] == 2


def test_a_mistyped_key_is_reported(mill):
    assert mill.cli(corpus__pth="x").returncode == 2
    assert metrics(mill)["exit_code"] == 2


def test_a_run_that_is_terminated_reports_the_code_that_it_exits_with(mill):
    mill.write("a.jsonl", texts.real(40) * 200)
    with mill.start(encode__engine="tokenizers") as process:
        until((mill.out / "tokenmill.json").exists)
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert process.returncode == metrics(mill)["exit_code"] == 143


def test_the_file_is_replaced_whole_and_its_label_is_the_outputs_path(mill):
    path = mill.keys["metrics__file"]
    mill.keys["output__dir"] = mill.folder / 'a "b"\\c'
    good_nights(mill, 1)
    first = path.read_text()
    with path.open() as reader:
        good_nights(mill, 2)
        assert reader.read() == first
    assert os.listdir(path.parent) == [path.name]
    assert {sample.labels["output"] for sample in samples(mill)} == {str(mill.keys["output__dir"])}


def test_a_share_leaves_the_last_result(mill):
    mill.write("a.jsonl", ["text"])
    assert mill.run(task__index=0, task__count=1).status == "share_done"
    assert not mill.keys["metrics__file"].exists()


def test_a_bad_place_is_refused_and_a_failed_write_only_warns(mill, caplog):
    source = mill.write("a.jsonl", ["text"])
    for place in ("s3://bucket/a.prom", mill.folder, ""):
        with pytest.raises(ConfigError, match="is not a local file"):
            mill.run(metrics__file=place)
    assert mill.run(metrics__file=source / "a.prom").status == "published"
    assert "was not written" in caplog.text


def test_the_alert_rules_use_metrics_that_every_run_writes(mill):
    with pytest.raises(CorpusError):
        mill.run()
    (group,) = yaml.safe_load((ROOT / "scripts/tokenmill.rules.yml").read_text())["groups"]
    used = [set(re.findall(r"tokenmill_(\w+)", rule["expr"])) for rule in group["rules"]]
    assert used == [{"exit_code"}, {"exit_code", "last_run_timestamp_seconds"}]
    assert used[1] <= metrics(mill).keys()


@pytest.mark.xdist_group("slurm")
@pytest.mark.slow
def test_slurms_last_job_reports_if_the_command_has_not_waited(mill, cluster):
    good_nights(mill, 1)
    mill.write("bad.jsonl", garbled(2))
    assert mill.run(executor__name="slurm", executor__wait=False).status == "submitted"
    until(lambda: metrics(mill)["exit_code"] == 6, seconds=120)
    assert (mill.out / "stopped.html").exists()
