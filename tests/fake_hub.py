"""A loopback server that speaks the Hub's protocol, as far as its client and `datasets` do."""

import hashlib
import itertools
import json
import random
import re
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(r"/api/(?:dataset|model)s/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class FakeHub:
    def __init__(self):
        self.reset()
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.hub = self
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
        self.repos = {}  # name: {revision: (commit, {path: (content, id)})}
        self.tokens = {}  # name: the token that a private repository wants
        self.served = []  # (path, start, end) of the file content that went out whole
        self.requests = []
        self.faults = []
        self.failure_rate = 0
        self.planned = {}  # a fault, by the number of the request that gets it
        self.cdn_faults = None  # if a list, files are redirected to a CDN that first gives these
        self.outage = None  # (content requests until it begins, seconds)
        self._down_until = 0
        self._random = random.Random(0)
        self._kinds = itertools.cycle(["429", "cut short", "503", "hang up", "500"])

    def publish(self, repo, files):
        """Make these files the repository's main branch, and return the commit."""
        files = {path: (data, hashlib.sha1(data).hexdigest()) for path, data in files.items()}
        commit = hashlib.sha1(repr([(p, f[1]) for p, f in files.items()]).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys(("main", commit), (commit, files)))
        return commit

    def bytes_served(self):
        return sum(end - start for _, start, end in self.served)

    def draw_fault(self):
        if fault := self.planned.get(len(self.requests)):
            return fault
        if self.outage and len(self.served) >= self.outage[0]:
            self._down_until, self.outage = time.monotonic() + self.outage[1], None
        if time.monotonic() < self._down_until:
            return "down"
        if self._random.random() < self.failure_rate:
            return next(self._kinds)
        return None


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2] if self.fault == "cut short" else body)

    def answer(self):
        hub, url = self.server.hub, urlsplit(self.path)
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(url.path)
        self.fault = hub.draw_fault()
        if self.fault:
            hub.faults.append(self.fault)
        if self.fault in ("down", "hang up"):
            return None
        if self.fault and self.fault.isdigit():
            return self.reply(
                int(self.fault), **({"Retry_After": "0"} if self.fault == "429" else {})
            )
        match = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        repo, verb, revision, path = match.groups() if match else (None,) * 4
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if repo not in hub.repos or hub.tokens.get(repo, token) != token:
            return self.reply(401, {"error": "no"}, X_Error_Code="RepoNotFound")
        if (revision or "main") not in hub.repos[repo]:
            return self.reply(404, {"error": "no"}, X_Error_Code="RevisionNotFound")
        commit, files = hub.repos[repo][revision or "main"]
        path = unquote(path or "")
        entries = _entries(files)
        if verb in (None, "revision"):
            return self.reply(200, {"id": repo, "sha": commit})
        if verb == "paths-info":
            asked = parse_qs(request.decode()).get("paths", [])
            return self.reply(200, [entries[each] for each in asked if each in entries])
        if verb == "tree" and (not path or entries.get(path, {}).get("type") == "directory"):
            deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            below = re.compile(re.escape(path and path + "/") + (".+" if deep else "[^/]+"))
            return self.reply(200, [entries[each] for each in entries if below.fullmatch(each)])
        if verb == "resolve" and path in files:
            if hub.cdn_faults is not None and self.command == "GET" and not url.query:
                return self.reply(302, Location=f"{hub.url}{url.path}?Signature=verysecret")
            if url.query and hub.cdn_faults:
                return self.reply(hub.cdn_faults.pop(0))
            return self.send_file(path, *files[path], commit)
        return self.reply(404, {"error": "no"}, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    def send_file(self, path, content, blob, commit):
        headers = {"ETag": f'"{blob}"', "X_Repo_Commit": commit, "Accept_Ranges": "bytes"}
        start, end, status = 0, len(content), 200
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end, status = int(asked[1]), min(end, int(asked[2] or end) + 1), 206
            headers["Content_Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        if self.command == "GET" and not self.fault:
            self.server.hub.served.append((path, start, end))
        return self.reply(status, content[start:end], **headers)

    do_GET = do_HEAD = do_POST = answer


def _entries(files):
    entries = {}
    for path, (content, blob) in files.items():
        entries[path] = {"type": "file", "path": path, "size": len(content), "oid": blob}
        while path := path.rpartition("/")[0]:
            entries[path] = {"type": "directory", "path": path, "oid": "0" * 40}
    return entries
