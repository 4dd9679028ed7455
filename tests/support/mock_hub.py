"""A hub on the loopback address, with as much of the real one's interface as the client needs."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "someone/m"
API = re.compile(rf"/api/models/{REPO}(/(?P<kind>revision|tree|paths-info)/(?P<revision>[^/]+)(/(?P<path>.*))?)?")
FILE = re.compile(rf"/{REPO}/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.branches = {}
        self.fetched = []  # (revision, file)
        self.status = None  # answers every request, if set
        self.after_listing = lambda: None

    def push(self, files, branch="main"):
        commit = hashlib.sha1(f"{self.url} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = files
        self.branches[branch] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        request = API.fullmatch(path) or FILE.fullmatch(path)
        if hub.status:
            return self.answer(hub.status)
        if not request:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        revision = unquote(request["revision"] or "main")
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if request["kind"] == "resolve":
            name = unquote(request["path"])
            hub.fetched.append((revision, name))
            return self.send_file(files[name], commit)
        if request["kind"] == "tree":
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            return self.answer(200, json.dumps(listing).encode())
        hub.after_listing()
        info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(info).encode())

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, data, commit):
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if part:
            return self.answer(206, data[int(part[1]) : int(part[2]) + 1], headers)
        return self.answer(200, data, headers)

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
