"""Reading back what the trackers have got, and the servers on loopback that they are given."""

import contextlib
import gzip
import json
import os
import struct
import subprocess
import sys
import threading
import urllib.request
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from engine.process.trees import kill_tree
from harness import until


@dataclass
class Tracked:
    """One run as a tracker has it."""

    name: str = ""
    tags: list = field(default_factory=list)
    group: str = ""
    config: dict = field(default_factory=dict)
    curves: dict = field(default_factory=dict)
    final: dict = field(default_factory=dict)
    status: str = ""
    raw: object = None


def curves_of(rows):
    curves = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if name != "step" and not name.startswith("_"):
                curves[name].append((row["step"], value))
    return dict(curves)


def curves_in(run):
    return curves_of(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))


def _final(values):
    return {k.removeprefix("final/"): v for k, v in values.items() if k.startswith("final/")}


def in_mlflow(database="mlflow.db", experiment="project"):
    """The runs, by name."""
    if not Path(database).exists():  # the client would create it
        return []
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    from mlflow import MlflowClient

    client, found = MlflowClient(f"sqlite:///{Path(database).absolute()}"), []
    experiment = client.get_experiment_by_name(experiment)
    for run in client.search_runs([experiment.experiment_id]) if experiment else []:
        id, tags = run.info.run_id, run.data.tags
        curves = {
            name: sorted((each.step, each.value) for each in client.get_metric_history(id, name))
            for name in run.data.metrics
            if not name.startswith("final/")
        }
        parent = tags.get("mlflow.parentRunId")
        group = client.get_run(parent).info.run_name if parent else ""
        own = sorted(value for key, value in tags.items() if key.startswith("tag."))
        results = curves, _final(run.data.metrics), tags.get("status"), run
        found.append(Tracked(run.info.run_name, own, group, run.data.params, *results))
    return sorted(found, key=lambda run: run.name)


def in_wandb(folder="wandb"):
    """The runs that `wandb sync` would upload, by name."""
    found = []
    for path in Path(folder).glob("offline-run-*/*.wandb"):
        run, rows, summary = Tracked(raw=list(_records(path))), [], {}
        for record in run.raw:
            if record.HasField("run"):
                run.name, run.tags = record.run.display_name, sorted(record.run.tags)
                run.group, run.config = record.run.run_group, _values(record.run.config.update)
            rows += [_values(record.history.item)] if record.HasField("history") else []
            summary |= _values(record.summary.update)
        run.curves, run.final, run.status = curves_of(rows), _final(summary), summary.get("status")
        found.append(run)
    return sorted(found, key=lambda run: run.name)


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, with pieces of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


@contextlib.contextmanager
def mlflow_server(database, port):
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri=sqlite:///{Path(database).absolute()}"]
    alone = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    alone["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    server = subprocess.Popen(command, env=os.environ | alone, start_new_session=True)

    def is_up():
        assert server.poll() is None
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

    try:
        until(is_up)
        yield
    finally:
        kill_tree(server.pid)
        server.wait()


@contextlib.contextmanager
def serving(answer):
    """Give the URL of a server that replies with the JSON of `answer(path, body)`.

    A tuple is an HTTP status and the JSON.
    """

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
            result = answer(self.path, body)
            status = 503 if result is None else 200
            status, result = result if isinstance(result, tuple) else (status, result)
            with contextlib.suppress(OSError):  # the client may have been ended
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(result).encode())

        do_GET = do_POST = do_PUT = do_CONNECT = reply

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class WandbServer:
    """Stands in for W&B's server, as far as the real client needs it to start and resume a run."""

    def __init__(self):
        self.run, self.rows, self.summary, self.deleted = {}, [], {}, []

    def delete_run(self):
        self.deleted.append(self.run["name"])
        self.run, self.rows, self.summary = {}, [], {}

    def __call__(self, path, body):
        if path.endswith("file_stream"):
            files = json.loads(body).get("files", {})
            if history := files.get("wandb-history.jsonl"):
                self.rows[history["offset"] :] = map(json.loads, history["content"])
            for line in files.get("wandb-summary.json", {}).get("content", []):
                self.summary = json.loads(line)
            return {}
        request = json.loads(body)
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "me"}}
        if "upsertBucket" in request["query"]:
            if (id := request["variables"].get("name")) in self.deleted:
                message = f"run {id} was previously created and deleted; try a new run id"
                return 409, {"errors": [{"message": message}], "data": {"upsertBucket": None}}
            self.run |= {k: v for k, v in request["variables"].items() if v is not None}
            return {
                "data": {"upsertBucket": {"bucket": self.run | {"id": "r", "project": project}}}
            }
        if "createRunFiles" in request["query"]:
            return {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}}
        if "RunResumeStatus" in request["query"]:
            return {"data": {"model": project | {"bucket": self.bucket() if self.run else None}}}
        return {"data": {"viewer": {"id": "u", "entity": "me", "username": "me", "flags": "{}"}}}

    def bucket(self):
        counts = {"historyLineCount": len(self.rows), "logLineCount": 0, "eventsLineCount": 0}
        tails = {"historyTail": json.dumps(list(map(json.dumps, self.rows[-1:])))}
        tails |= {"eventsTail": "[]", "summaryMetrics": json.dumps(self.summary)}
        return self.run | counts | tails | {"id": "r", "wandbConfig": '{"t": 1}'}
