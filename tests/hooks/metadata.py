"""The three clouds' metadata services on loopback, as strict about headers and tokens as their docs say."""

import contextlib
import json
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def event(kind, machine="pool_3", **more):
    usual = {"EventId": uuid.uuid4().hex, "EventStatus": "Scheduled", "NotBefore": "Mon, 19 Sep 2016 18:29:47 GMT"}
    return {**usual, "EventType": kind, "Resources": ["pool_1", machine], **more}


class Service(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.tokens, self.events = [], set(), []
        self.is_doomed = False
        self.gives_tokens = self.needs_token = True

    def doom(self):
        """Give notice, and wait until the poller, which then ends, has read it."""
        self.is_doomed, self.events = True, [event("Preempt")]
        until(lambda: "trainhooks-notices" not in [thread.name for thread in threading.enumerate()])

    def await_polls(self):
        target = len(self.requests) + 6
        until(lambda: len(self.requests) >= target)

    def answer(self, method, path, headers):
        if (method, path) == ("PUT", "/latest/api/token"):
            if not self.gives_tokens or not 0 < int(headers["X-aws-ec2-metadata-token-ttl-seconds"]) <= 21600:
                return 403, ""
            self.tokens.add(token := uuid.uuid4().hex)
            return 200, token
        if method == "GET" and path.startswith("/latest/meta-data/"):
            if self.needs_token and headers["X-aws-ec2-metadata-token"] not in self.tokens:
                return 401, ""
            if path.endswith("/spot/instance-action") and self.is_doomed:
                return 200, '{"action": "stop", "time": "2017-09-18T08:22:00Z"}'
            return (200, "i-1") if path.endswith("/instance-id") else (404, "")
        if path == "/computeMetadata/v1/instance/preempted" and headers["Metadata-Flavor"] == "Google":
            return 200, "TRUE" if self.is_doomed else "FALSE"
        if method == "GET" and headers["Metadata"] == "true":
            if path == "/metadata/instance/compute/name?api-version=2021-02-01&format=text":
                return 200, "Pool_3"
            if path == "/metadata/scheduledevents?api-version=2020-07-01":
                return 200, json.dumps({"DocumentIncarnation": 1, "Events": self.events})
        return 400, ""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, text = self.server.answer(self.command, self.path, self.headers)
        self.server.requests.append((self.command, self.path))
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

    def do_PUT(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving():
    with Service() as service:
        threading.Thread(target=service.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()
