"""A web server on loopback that is also a Hub with one dataset repository, o/d, and one bucket, o/b."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Site(ThreadingHTTPServer):
    """`files` is the latest content. `before(path)` may return a status to answer with."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.files, self.commits, self.requests, self.headers = {}, {}, [], {}
        self.before = lambda path: None

    def commit(self, files):
        self.files = files
        self.sha = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.sha] = files

    def downloads(self):
        return [line for line in self.requests if line.startswith("GET") and "/resolve/" in line]

    def handle_error(self, request, client_address):
        """A client may hang up."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self):
        site, (path, _, query) = self.server, unquote(self.path).partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        site.requests.append(f"{self.command} {path}")
        if status := site.before(path):
            return self.send(b"", status)
        if found := re.fullmatch(r"/api/(?:datasets/o/d/(tree|paths-info)/([^/]+)|buckets/o/b/tree)/?(.*)", path):
            entries = _entries(site.commits.get(found[2], site.files), found[3], "recursive=true" in query.lower())
            if found[1] == "paths-info":
                entries = [entry for entry in _entries(site.files, "", True) if entry["path"] in unquote(body)]
            return self.send(json.dumps(entries).encode(), 200 if entries or found[1] != "tree" else 404)
        if path.startswith("/api/"):
            about = {"id": "o/d", "sha": site.sha, "siblings": [{"rfilename": name} for name in site.files]}
            about |= {"private": False, "createdAt": "2026-01-01T00:00:00.000Z", "size": 1, "totalFiles": 1}
            return self.send(json.dumps(about).encode())
        revision, name = re.fullmatch(r"/(?:datasets/o/d/resolve/([^/]+)/|buckets/o/b/resolve/)?(.*)", path).groups()
        data = site.commits.get(revision, site.files).get(name)
        if data is None:
            return self.send(b"", 404)
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": site.sha} | site.headers
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
            return self.send(data[start:end], 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"})
        return self.send(data, 200, headers)

    do_GET = do_HEAD = do_POST = answer

    def send(self, data, status=200, headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | dict(headers)).items():
            self.send_header(name, str(value))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)


def _entries(files, folder, recursive):
    prefix, entries = f"{folder.rstrip('/')}/".lstrip("/"), {}
    for name, data in files.items():
        inner, digest = name.removeprefix(prefix), hashlib.sha1(data).hexdigest()
        if name.startswith(prefix) and "/" in inner:
            path = prefix + inner.partition("/")[0]
            entries[path] = {"type": "directory", "path": path, "oid": "0", "uploadedAt": "2026-01-01T00:00:00.000Z"}
        if name.startswith(prefix) and (recursive or "/" not in inner):
            entries[name] = {"type": "file", "path": name, "size": len(data), "oid": digest, "xetHash": digest}
    return list(entries.values())
