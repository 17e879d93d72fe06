"""A Hugging Face Hub on the loopback interface."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

REPOSITORY_PATTERN = r"(datasets/|models/)?(?P<repository>[^/]+/[^/]+)"
REVISION_PATTERN = r"(?P<revision>[^/]+)"
ROUTES = {
    "info": re.compile(rf"/api/{REPOSITORY_PATTERN}(/revision/{REVISION_PATTERN})?"),
    "tree": re.compile(rf"/api/{REPOSITORY_PATTERN}/tree/{REVISION_PATTERN}/?"),
    "file": re.compile(rf"/{REPOSITORY_PATTERN}/resolve/{REVISION_PATTERN}/(?P<path>.+)"),
}


def compute_sha1(content):
    return hashlib.sha1(content).hexdigest()


class MockHub(ThreadingHTTPServer):
    """Serves the published commits, and responds with HTTP 429 after `request_quota` requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requested_paths = []
        self.request_quota = float("inf")
        self.commit_hashes = {}
        self.files_by_commit = {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish_directory(self, repository, directory, revision=None):
        """Commit the files under `directory` as `revision`, a branch or a hash. Return the commit hash."""
        paths = (path for path in directory.rglob("*") if path.is_file())
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        is_hash = re.fullmatch("[0-9a-f]{40}", revision or "")
        commit_hash = revision if is_hash else compute_sha1(b"".join(files.values()))
        self.files_by_commit[commit_hash] = files
        for name in (revision or "main", commit_hash):
            self.commit_hashes.setdefault(repository, {})[name] = commit_hash
        return commit_hash

    def stop_server(self):
        self.shutdown()
        self.server_close()


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requested_paths.append(path)
        if len(self.server.requested_paths) > self.server.request_quota:
            return self.send_content(HTTPStatus.TOO_MANY_REQUESTS, headers={"Retry-After": "300"})
        for route_name, pattern in ROUTES.items():
            if match := pattern.fullmatch(path):
                return self.serve_route(route_name, match)
        return self.send_content(HTTPStatus.NOT_FOUND)

    def do_HEAD(self):
        self.do_GET()

    def serve_route(self, route_name, match):
        revisions = self.server.commit_hashes.get(match["repository"])
        commit_hash = (revisions or {}).get(unquote(match["revision"] or "main"))
        if commit_hash is None:
            error_code = "RevisionNotFound" if revisions else "RepoNotFound"
            return self.send_content(HTTPStatus.NOT_FOUND, headers={"X-Error-Code": error_code})
        files = self.server.files_by_commit[commit_hash]
        if route_name == "info":
            content = json.dumps({"id": match["repository"], "sha": commit_hash}).encode()
        elif route_name == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(data), "oid": compute_sha1(data)}
                for path, data in files.items()
            ]
            content = json.dumps(entries).encode()
        else:
            content = files[unquote(match["path"])]
        headers = {"X-Repo-Commit": commit_hash, "ETag": compute_sha1(content)}
        return self.send_content(HTTPStatus.OK, content, headers)

    def send_content(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(content)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_hub(cache_directory, monkeypatch):
    """Start an empty Hub, cached in `cache_directory`. A connection to any other address fails the test."""
    mock_hub = MockHub()
    file_url_template = mock_hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", mock_hub.url)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", file_url_template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    set_offline(monkeypatch, is_offline=False)
    create_connection = socket.create_connection

    def connect_to_mock(address, *args, **kwargs):
        if address != mock_hub.server_address:
            pytest.fail(f"Unexpected connection to {address}.")
        return create_connection(address, *args, **kwargs)

    monkeypatch.setattr("socket.create_connection", connect_to_mock)
    try:
        yield mock_hub
    finally:
        mock_hub.stop_server()


def set_offline(monkeypatch, *, is_offline=True):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
