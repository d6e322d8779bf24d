"""Enough of the Hub's HTTP interface, on this machine, for the real client to publish and download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body=b"", status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def refused(self):
        """Sends the refusal that a test has set for a part of this request's path, if there is one."""
        for part, (status, headers) in self.server.refusals.items():
            if part in self.path:
                self.reply(status=status, **headers)
                return True
        return False

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply()

    def do_POST(self):
        path, body, server = urlsplit(self.path).path, self.body(), self.server
        if self.refused():
            return
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'team'}/{request['name']}"
            exists = repo in server.repos
            if not exists and (request.get("private") or request.get("visibility") == "private"):
                server.private.add(repo)
            server.repos.setdefault(repo, [])
            self.reply({"url": f"{server.url}/{repo}"}, 409 if exists else 200)
        elif "/preupload/" in path:
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
            self.reply({"files": [{"path": n, "uploadMode": mode, "shouldIgnore": False} for n, mode in modes.items()]})
        elif path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for blob in objects:
                blob["actions"] = {"upload": {"href": f"{server.url}/blobs/{blob['oid']}"}}
            self.reply({"transfer": "basic", "objects": objects})
        elif found := re.fullmatch("/api/models/(.+)/commit/main", path):
            history = server.repos[found[1]]
            files = dict(history[-1][1]) if history else {}
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "lfsFile":
                    files[line["value"]["path"]] = server.blobs[line["value"]["oid"]]
            history.append((commit := hashlib.sha1(body).hexdigest(), files))
            self.reply({"commitOid": commit, "commitUrl": f"{server.url}/{found[1]}/commit/{commit}"})
        else:
            self.reply({}, 200 if path == "/api/validate-yaml" else 404)

    def do_GET(self):
        if self.refused():
            return
        if (repo := urlsplit(self.path).path.removeprefix("/api/models/")) in self.server.repos:
            return self.reply({"id": repo, "private": repo in self.server.private})
        if "/additional_chat_templates" in self.path:  # every tokenizer asks for this folder
            return self.reply(status=404, X_Error_Code="EntryNotFound")
        if (found := re.fullmatch("(.+)/tree/main", repo)) and found[1] in self.server.repos:
            files = self.server.repos[found[1]][-1][1]
            return self.reply([{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files])
        found = re.fullmatch("/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", unquote(urlsplit(self.path).path))
        if not found or found[1] not in self.server.repos:
            return self.reply(status=404, X_Error_Code="RepoNotFound")
        matching = [entry for entry in self.server.repos[found[1]] if found[2] in ("main", entry[0])]
        if not matching:
            return self.reply(status=404, X_Error_Code="RevisionNotFound")
        commit, files = matching[-1]
        if found[3] not in files:
            return self.reply(status=404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        self.reply(files[found[3]], ETag=f'"{hashlib.sha256(files[found[3]]).hexdigest()}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


@contextmanager
def local_hub():
    """A server with `url`, and `repos`: for each name a list of (commit, {path: bytes}).

    `private` holds the names of the private repositories. `refusals` maps a part of a path to (status, headers).
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.repos, server.blobs = f"http://127.0.0.1:{server.server_port}", {}, {}
        server.private, server.refusals = set(), {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
