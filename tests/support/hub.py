"""A server on loopback that answers as the Hugging Face Hub does, with its status codes and its error headers."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40
MEMBER, STRANGER = "hf_member", "hf_stranger"  # the tokens of an account with access, and of one without


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        if "/resolve/" in self.path:
            self.server.downloads.append(self.path)
        self.wfile.write(self._answer())

    def _answer(self):
        status, headers, content = self._decide()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return content

    def _decide(self):
        path = self.path.partition("?")[0].removeprefix("/api").removeprefix("/datasets")
        _, _, repository, action, revision, name = [*path.split("/", 5), "", "", "", ""][:6]
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ("", MEMBER, STRANGER):
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if repository == "busy":
            return 402, {}, b""
        if repository == "gated" and token != MEMBER:
            return 403 if token else 401, {"X-Error-Code": "GatedRepo"}, b""
        if repository not in ("open", "gated", "private") or (repository == "private" and token != MEMBER):
            return 404 if token else 401, {"X-Error-Code": "RepoNotFound"}, b""
        if revision not in ("main", COMMIT) and action:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if action == "tree":
            listed = [
                {"type": "file", "path": n, "size": len(own), "oid": hashlib.sha1(own).hexdigest()}
                for n, own in self.server.files.items()
            ]
            return 200, {}, json.dumps(listed).encode()
        if action != "resolve":
            files = [{"rfilename": name} for name in self.server.files]
            return 200, {}, json.dumps({"id": f"lab/{repository}", "sha": COMMIT, "siblings": files}).encode()
        if (content := self.server.files.get(name)) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub():
    """Its repositories `lab/open`, `lab/gated` and `lab/private` all hold its `files`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.downloads, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
