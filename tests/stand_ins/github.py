"""GitHub's Actions API on loopback, with its logs on a second host (another port)."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

TOKEN = "ghp_standin"


def actions_log(*lines):
    return (
        "\ufeff" + "".join(f"2026-01-02T03:04:05.6789012Z {line}\r\n" for line in lines)
    ).encode()


class GitHub:
    def __init__(self, latency=0.0):
        self.latency = latency
        self.workflows = [
            {"id": n, "name": f"Other {n}", "path": f".github/workflows/{n}.yml", "state": "active"}
            for n in range(120)
        ]
        self.workflows.append(
            {
                "id": 777,
                "name": "PR Test",
                "path": ".github/workflows/pr-test.yml",
                "state": "active",
            }
        )
        self.runs, self.jobs, self.artifacts, self.logs = [], {}, {}, {}
        #: For a job's log, what happens to the next requests: a status, (status, headers), or "drop".
        self.faults = {}
        #: (time, path, Authorization header) for the API and for the log host.
        self.api_requests, self.log_requests = [], []
        self._servers = [self._serve(self._api), self._serve(self._blob)]
        self.url, self._blob_url = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def add_run(self, *jobs, branch="main", event="schedule", artifacts=None):
        """Each job is (name, conclusion, log). A later run is newer. Returns the jobs' ids."""
        id = len(self.runs) + 1
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(1_700_000_000 + id * 3600))
        self.runs.insert(0, {"id": id, "created_at": when, "branch": branch, "event": event})
        self.jobs[id], self.artifacts[id] = [], []
        for n, (name, content) in enumerate((artifacts or {}).items(), id * 1000 + 900):
            self.artifacts[id].append({"id": n, "name": name, "size_in_bytes": len(content)})
            self.logs[n] = content
        for n, (name, conclusion, log) in enumerate(jobs):
            self.jobs[id].append(
                {"id": id * 1000 + n, "name": name, "conclusion": conclusion, "completed_at": when}
            )
            self.logs[id * 1000 + n] = log.replace(b"2026-01-02T03:04:05", when[:-1].encode())
        return [job["id"] for job in self.jobs[id]]

    def _serve(self, answer):
        latency = self.latency

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                time.sleep(latency)
                status, headers, body = answer(self)
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

            def handle_error(self, *_):
                pass

        server = Server(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        return server

    def _api(self, request):
        self.api_requests.append((time.monotonic(), request.path, request.headers["Authorization"]))
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query))
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {}, b'{"message": "Bad credentials"}'
        if request.headers["X-GitHub-Api-Version"] != "2022-11-28":
            return 400, {}, b"{}"
        if url.path.startswith("/repos/o/old-name/"):
            return 301, {"Location": self.url + request.path.replace("old-name", "r")}, b""
        path = url.path.removeprefix("/repos/o/r/actions/")
        if path == "workflows":
            return self._page("workflows", self.workflows, url, query)
        if path == "workflows/777/runs":
            runs = [
                r
                for r in self.runs
                if all(query.get(key, r[key]) == r[key] for key in ("branch", "event"))
            ]
            return self._page("workflow_runs", runs, url, query)
        if found := re.fullmatch(r"runs/(\d+)/jobs", path):
            return self._page("jobs", self.jobs[int(found[1])], url, query)
        if found := re.fullmatch(r"runs/(\d+)/artifacts", path):
            return self._page("artifacts", self.artifacts[int(found[1])], url, query)
        if found := re.fullmatch(r"(?:jobs|artifacts)/(\d+)/(?:logs|zip)", path):
            faults = self.faults.get(int(found[1]))
            fault = faults.pop(0) if faults else None
            if fault in (None, "drop"):
                return 302, {"Location": f"{self._blob_url}/{found[1]}?sig=signed&{fault}"}, b""
            return (fault, {}, b"{}") if isinstance(fault, int) else (*fault, b"{}")
        return 404, {}, b'{"message": "Not Found"}'

    def _page(self, key, items, url, query):
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("cursor", 0))
        following = f"{self.url}{url.path}?{urlencode(query | {'cursor': page + 1})}"
        headers = {"Link": f'<{following}>; rel="next"'} if (page + 1) * size < len(items) else {}
        # Each later page repeats an item, as when a new one has pushed the list along.
        listed = items[max(page * size - 1, 0) : (page + 1) * size]
        return 200, headers, json.dumps({"total_count": len(items), key: listed}).encode()

    def _blob(self, request):
        self.log_requests.append((time.monotonic(), request.path, request.headers["Authorization"]))
        log = self.logs[int(urlsplit(request.path).path[1:])]
        if request.path.endswith("drop"):
            return 200, {"Content-Length": len(log), "Connection": "close"}, log[:10]
        return 200, {}, log
