"""A loopback server that answers wandb's own client, with the queries that its source makes.

The real client and its background service run against it. What the real server does with a request
is taken from what the client expects back, and has not been checked against that server.
"""

import gzip
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "slotstack", "entity": {"id": "e", "name": "user"}}


@dataclass
class StoredRun:
    name: str
    config: str = "{}"
    summary: str = "{}"
    lines: list = field(default_factory=list)
    alerts: list = field(default_factory=list)
    exit_code: int | None = None

    @property
    def history(self):
        return [json.loads(line) for line in self.lines]

    def described(self):
        return {
            "id": self.name,
            "name": self.name,
            "project": PROJECT,
            "config": self.config,
            "wandbConfig": '{"t": {}}',  # without it, the client takes the run for a new one
            "summaryMetrics": self.summary,
            "historyTail": json.dumps(self.lines[-1:]),
            "historyLineCount": len(self.lines),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
        }


class Refused(Exception):
    pass


class FakeWandb:
    def __init__(self):
        self.runs, self.deleted = {}, set()
        self.can_rewind, self.is_refusing = True, False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.wandb = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "k" * 40}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def query(self, operation, asked):
        if self.is_refusing:
            raise Refused(403, "permission denied")
        match operation:
            case "Viewer" | "GetViewer":
                return {"viewer": {"id": "u", "entity": "user", "username": "user"}}
            case "RunResumeStatus":
                run = self.runs.get(asked["name"])
                return {"model": PROJECT | {"bucket": run and run.described()}}
            case "UpsertBucket":
                name = asked.get("name") or asked["id"]
                if name in self.deleted:
                    raise Refused(410, f"run {name} was previously created and deleted")
                run = self.runs.setdefault(name, StoredRun(name))
                run.config = asked.get("config") or run.config
                return {"upsertBucket": {"bucket": run.described()}}
            case "RewindRun":
                if not self.can_rewind:
                    raise Refused(400, "rewind is not enabled for this account")
                run, last = self.runs[asked["runName"]], asked["metricValue"]
                run.lines = [line for line in run.lines if json.loads(line)["_step"] <= last]
                return {"rewindRun": {"rewoundRun": run.described()}}
            case "NotifyScriptableRunAlert":
                self.runs[asked["runName"]].alerts.append((asked["title"], asked["text"]))
            case "CreateRunFiles":
                files = [{"name": n, "uploadUrl": f"{self.url}/upload"} for n in asked["files"]]
                return {"createRunFiles": {"uploadHeaders": [], "files": files}}
        return {}

    def stream(self, name, request):
        run, files = self.runs[name], request.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            offset, lines = history["offset"], history["content"]
            run.lines[offset : offset + len(lines)] = lines
        if summary := files.get("wandb-summary.json"):
            run.summary = summary["content"][-1]
        run.exit_code = request.get("exitcode")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, reply = 200, {}
        try:
            if self.path == "/graphql":
                request = json.loads(body)
                operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
                reply = {"data": self.server.wandb.query(operation, request.get("variables"))}
            elif self.path.endswith("/file_stream"):
                self.server.wandb.stream(self.path.split("/")[-2], json.loads(body))
        except Refused as refusal:
            status, reply = refusal.args[0], {"errors": [{"message": refusal.args[1]}]}
        content = json.dumps(reply).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_PUT = answer
