"""What the services and tools that a corpus comes from really do."""

import errno
import io
import os
import tarfile
from types import SimpleNamespace

import pytest

from pipeline import remote
from pipeline.errors import CorpusError
from tests.support import servers
from tests.support.mill import jsonl

FAILURE = b"HTTP/1.1 500 Internal Server Error\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


def test_a_failed_listing_of_a_bucket_drops_no_folder(mill, s3, s3_port, bucket):
    for name in ("a/1.jsonl", "b/2.jsonl", "c/3.jsonl", "c/deep/4.jsonl"):
        s3.pipe_file(f"{bucket}/c/{name}", jsonl([name]))
    failed = set()

    def fail_once(head):
        if "list-type" in head and (request := head.split()[1]) not in failed:
            failed.add(request)
            return FAILURE

    with servers.serving(servers.Relay(s3_port)) as relay:
        relay.answer, mill.environment["AWS_ENDPOINT_URL"] = fail_once, relay.url
        done = mill.cli(corpus__path=f"{bucket}/c/*/*.jsonl")
    assert failed
    assert "trying again" not in done.stderr
    assert mill.texts() == ["a/1.jsonl", "b/2.jsonl", "c/3.jsonl"]


@pytest.mark.parametrize("pattern", ["*/*.jsonl", "**/*.jsonl"])
def test_a_failed_listing_of_a_folder_is_an_error(mill, monkeypatch, pattern):
    def listdir(path, real=os.listdir):
        if str(path).endswith("/b"):
            raise OSError(errno.EIO, "Input/output error", path)
        return real(path)

    for name in "ab":
        mill.write(f"{name}/1.jsonl", [name])
    monkeypatch.setattr(os, "listdir", listdir)
    with pytest.raises(CorpusError, match="Cannot read b: Input/output"):
        mill.run(corpus__path=f"{mill.corpus}/{pattern}")


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_that_is_the_only_name_of_its_data_is_refused(mill, kind):
    def write(target):
        with tarfile.open(mill.corpus / "a.tar", "w") as archive:
            for name in ("good.jsonl", ".blob"):
                member = tarfile.TarInfo(name)
                member.size = len(jsonl([name]))
                archive.addfile(member, io.BytesIO(jsonl([name])))
            link = tarfile.TarInfo("link.jsonl")
            link.type, link.linkname = kind, target
            archive.addfile(link)

    write(".blob")
    with pytest.raises(CorpusError, match="link.jsonl in it is a link to .blob"):
        mill.run()
    write("good.jsonl")
    assert mill.run().documents == 1


def test_the_hubs_rate_limit_is_waited_out(monkeypatch):
    waits = []
    monkeypatch.setattr(remote.time, "sleep", waits.append)

    def request():
        if waits:
            return "answer"
        error = OSError("429")
        error.response = SimpleNamespace(status_code=429, headers={"ratelimit": '"api";r=0;t=20'})
        raise error

    assert (remote.retry("hf://datasets/o/d", request), waits) == ("answer", [21])
