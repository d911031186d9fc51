"""A fake Hub on a loopback port, complete enough for the real client to push and to load."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

TOKEN = "hf_fake_token"
LICENSE_IDS = ("apache-2.0", "mit", "bsd-3-clause", "gpl-3.0", "cc-by-4.0", "other")  # some of the Hub's


class FakeHub:
    def __init__(self):
        self.reset()

    def reset(self):
        self.repos, self.blobs, self.commits = {}, {}, []
        self.faults = {}  # from a part of a path to a status code, or to "drop"


def find_metadata_errors(card):
    front_matter = re.match(r"\s*---\n(.*?)\n---\n", card, re.DOTALL)
    metadata = (yaml.safe_load(front_matter[1]) if front_matter else None) or {}
    if metadata.get("license") in (None, *LICENSE_IDS):
        return []
    return [{"message": f'"license" must be one of [{", ".join(LICENSE_IDS)}]'}]


def list_entries(files):
    directories = {path.rpartition("/")[0] for path in files} - {""}
    entries = [{"type": "directory", "path": path, "oid": "0"} for path in directories]
    for path, data in files.items():
        entries.append(
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        )
    return entries


def build_handler(hub):
    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def send_json_response(self, value, status=200, headers=()):
            body = value if isinstance(value, bytes) else json.dumps(value).encode()
            self.send_response(status)
            for name, header in ({"Content-Length": len(body)} | dict(headers)).items():
                self.send_header(name, header)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def handle_request(self):
            path, host = unquote(urlsplit(self.path).path), f"http://{self.headers['Host']}"
            fault = next((fault for part, fault in hub.faults.items() if part in path), None)
            if fault == "drop":
                return self.connection.close()
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            is_authorized = self.headers["Authorization"] == f"Bearer {TOKEN}"
            if fault:
                return self.send_json_response({"error": "refused"}, fault)
            if path == "/api/whoami-v2":
                return self.send_json_response({"name": "me"}, 200 if is_authorized else 401)
            if path == "/api/validate-yaml":
                errors = find_metadata_errors(json.loads(body)["content"])
                return self.send_json_response({"errors": errors}, 400 if errors else 200)
            if path.startswith("/blobs/"):
                hub.blobs[path.removeprefix("/blobs/")] = body
                return self.send_json_response({})
            if path == "/api/repos/create":
                request = json.loads(body)
                name = f"{request['organization']}/{request['name']}"
                is_private = request.get("private") or request.get("visibility") == "private"
                status = 409 if name in hub.repos else 200
                hub.repos.setdefault(name, {"private": is_private, "files": {}})
                return self.send_json_response({"url": f"{host}/{name}"}, status)

            name, endpoint = re.match(r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/.]+)(.*)", path).groups()
            repo = hub.repos.get(name)
            if repo is None or (repo["private"] and not is_authorized):
                return self.send_json_response({}, 404, {"X-Error-Code": "RepoNotFound"})
            self.handle_repo_request(name, repo, endpoint, body, host)

        def handle_repo_request(self, name, repo, endpoint, body, host):
            files = repo["files"]
            sha = hashlib.sha1(b"".join([name.encode(), *files.values()])).hexdigest()
            if endpoint.startswith("/preupload"):
                paths = [file["path"] for file in json.loads(body)["files"]]
                modes = ["lfs" if path.endswith((".safetensors", ".png")) else "regular" for path in paths]
                entries = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes)]
                self.send_json_response({"files": entries})
            elif endpoint.endswith("/objects/batch"):
                objects = json.loads(body)["objects"]
                for blob in objects:
                    blob["actions"] = {"upload": {"href": f"{host}/blobs/{blob['oid']}"}}
                self.send_json_response({"transfer": "basic", "objects": objects})
            elif endpoint.startswith("/commit"):
                self.apply_commit(files, [json.loads(line) for line in body.splitlines()[1:]])
                self.send_json_response({"commitUrl": f"{host}/{name}/commit/{sha}", "commitOid": sha})
            elif endpoint.startswith("/tree"):
                directory = "".join(endpoint.split("/", 3)[3:])
                entries = list_entries(files)
                if "recursive=true" in self.path.lower():
                    entries = [entry for entry in entries if entry["path"].startswith(directory)]
                else:
                    entries = [entry for entry in entries if entry["path"].rpartition("/")[0] == directory]
                self.send_json_response(entries)
            elif endpoint.startswith("/paths-info"):
                paths = parse_qs(body.decode()).get("paths", [])
                self.send_json_response([entry for entry in list_entries(files) if entry["path"] in paths])
            elif endpoint.startswith("/resolve"):
                data = files.get(endpoint.split("/", 3)[3])
                if data is None:
                    return self.send_json_response(
                        {}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}
                    )
                self.send_json_response(
                    data, 200, {"X-Repo-Commit": sha, "ETag": hashlib.sha1(data).hexdigest()}
                )
            else:
                siblings = [{"rfilename": path} for path in files]
                self.send_json_response(
                    {"id": name, "sha": sha, "private": repo["private"], "siblings": siblings}
                )

        def apply_commit(self, files, operations):
            for operation in operations:
                file = operation["value"]
                if operation["key"] == "deletedFile":
                    del files[file["path"]]
                else:
                    files[file["path"]] = hub.blobs.get(file.get("oid")) or base64.b64decode(file["content"])
            hub.commits.append([operation["value"]["path"] for operation in operations])

        do_GET = do_HEAD = do_POST = do_PUT = handle_request

    return Handler
