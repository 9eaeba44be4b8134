"""This module mocks the Hugging Face Hub's repository routes on loopback, and can inject faults."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 4
LFS_SIZE = 10_000
_REPO = r"(?P<name>[\w.-]+/[\w.-]+)"


def _git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _etag(content):
    return hashlib.sha256(content).hexdigest() if len(content) >= LFS_SIZE else _git_id(content)


class Hub(ThreadingHTTPServer):
    """A Hub serves the repositories in `repos`, logs each request, and fails those that `faults` names."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # (type, name) -> {commit: files}, oldest first
        self.objects, self.is_public = {}, False
        self.requests = []
        self.faults = {}  # a part of "METHOD path" -> its next outcomes: a status, gated, drop, corrupt or None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def commit(self, kind, name, files):
        """Add a commit that holds exactly these files, and return its hash."""
        history = self.repos.setdefault((kind, name), {})
        history[commit := hashlib.sha1(f"{name}{len(history)}".encode()).hexdigest()] = files
        return commit

    def downloads(self):
        """Return the paths of the dataset files that were downloaded."""
        return sorted(line.split("/", 6)[-1] for line in self.requests if re.match("GET /datasets/.*/resolve/", line))


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(line := f"{self.command} {path}")
        self.fault = next((queue.pop(0) for part, queue in hub.faults.items() if re.search(part, line) and queue), None)
        if self.fault == "gated":
            return self.reply({"error": "restricted"}, 403, {"X-Error-Code": "GatedRepo"})
        if isinstance(self.fault, int):
            return self.reply({"error": "refused"}, self.fault, {"Retry-After": "0", "X-Error-Message": "refused"})
        for pattern, route in self.ROUTES.items():
            if match := re.fullmatch(pattern, path):
                return (
                    route(self, **match.groupdict())
                    if "name" not in match.groupdict()
                    else self.in_repo(route, **match.groupdict())
                )
        self.reply({"error": f"no route for {path}"}, 404)

    do_HEAD = do_POST = do_PUT = do_GET

    def reply(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault == "drop" else body)

    def in_repo(self, route, kind, name, revision=None, **rest):
        self.repo = (kind or "model", name)
        if not (history := self.server.repos.get(self.repo)):
            return self.reply({"error": "not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        self.commit = list(history)[-1] if revision in (None, "main") else revision
        if self.commit not in history:
            return self.reply({"error": "not found"}, 404, {"X-Error-Code": "RevisionNotFound"})
        route(self, history[self.commit], **rest)

    def info(self, files):
        self.reply(
            {
                "id": self.repo[1],
                "sha": self.commit,
                "private": not self.server.is_public,
                "siblings": [{"rfilename": name} for name in files],
            }
        )

    def tree(self, files):
        start, page = int(parse_qs(urlsplit(self.path).query).get("cursor", [0])[0]), []
        for name, content in sorted(files.items())[start : start + PAGE]:
            lfs = (
                {"oid": _etag(content), "size": len(content), "pointerSize": 130} if len(content) >= LFS_SIZE else None
            )
            page.append({"type": "file", "path": name, "size": len(content), "oid": _git_id(content), "lfs": lfs})
        link = f'<{self.server.url}{urlsplit(self.path).path}?cursor={start + PAGE}>; rel="next"'
        self.reply(page, headers={"Link": link} if start + PAGE < len(files) else {})

    def resolve(self, files, path):
        if path not in files:
            return self.reply({"error": "not found"}, 404, {"X-Error-Code": "EntryNotFound"})
        content = files[path]
        headers = {"X-Repo-Commit": self.commit, "ETag": f'"{_etag(content)}"'}
        if self.fault == "corrupt":
            content = content[:-1] + bytes([content[-1] ^ 1])
        if span := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", "")):
            headers["Content-Range"] = f"bytes {span[1]}-{len(content) - 1}/{len(content)}"
        self.reply(content[int(span[1]) if span else 0 :], 206 if span else 200, headers)

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        exists = (asked["type"], name) in self.server.repos
        if not exists:
            self.server.created = asked
            self.server.commit(asked["type"], name, {".gitattributes": b"*.tar filter=lfs\n"})
        self.reply({"url": f"{self.server.url}/datasets/{name}"}, 409 if exists else 200)

    def preupload(self, files):
        modes = {
            file["path"]: "lfs" if file["size"] >= LFS_SIZE else "regular" for file in json.loads(self.body)["files"]
        }
        self.reply(
            {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
        )

    def batch(self, files):
        objects = json.loads(self.body)["objects"]
        self.reply(
            {"objects": [o | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{o['oid']}"}}} for o in objects]}
        )

    def store(self, oid):
        self.server.objects[oid] = self.body
        self.reply({})

    def make_commit(self, files):
        files = dict(files)
        for line in map(json.loads, self.body.splitlines()):
            match line["key"], line["value"]:
                case "file", {"path": path, "content": content}:
                    files[path] = base64.b64decode(content) + b"!" * (self.fault == "corrupt")
                case "lfsFile", {"path": path, "oid": oid}:
                    files[path] = self.server.objects[oid]
                case "deletedFile", {"path": path}:
                    del files[path]
        commit = self.server.commit(*self.repo, files)
        self.reply({"commitOid": commit, "commitUrl": f"{self.server.url}/datasets/{self.repo[1]}/commit/{commit}"})

    _API = rf"/api/(?P<kind>model|dataset)s/{_REPO}"
    ROUTES = {  # noqa: RUF012
        "/api/repos/create": create,
        "/api/validate-yaml": lambda self: self.reply({}),
        r"/lfs/(?P<oid>\w+)": store,
        rf"{_API}(?:/revision/(?P<revision>\w+))?": info,
        rf"{_API}/tree/(?P<revision>\w+)": tree,
        rf"{_API}/preupload/(?P<revision>\w+)": preupload,
        rf"{_API}/commit/(?P<revision>\w+)": make_commit,
        rf"/(?P<kind>dataset)s/{_REPO}\.git/info/lfs/objects/batch": batch,
        rf"/(?:(?P<kind>dataset)s/)?{_REPO}/resolve/(?P<revision>\w+)/(?P<path>.+)": resolve,
    }
