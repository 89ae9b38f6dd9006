"""A hub on a local port, which serves one model from a folder or refuses as it is told to."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
        self.commit = "a" * 40
        self.refusals = {}  # From a part of a path to a status, an error code and a message.


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        for part, (status, code, message) in hub.refusals.items():
            if part in path:
                return self._send(status, b"", {"X-Error-Code": code, "X-Error-Message": message})
        if "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(data), "oid": _oid(data)} for n, data in hub.files.items()]
            return self._send(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            info = {"id": "maker/model", "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            return self._send(200, json.dumps(info).encode())
        data = hub.files[path.rpartition("/")[2]]
        return self._send(200, data, {"X-Repo-Commit": hub.commit, "ETag": f'"{_oid(data)}"'})

    do_HEAD = do_GET

    def _send(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **(headers or {})}.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def running_hub(folder):
    with MockHub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
