"""A stand-in for the Hugging Face Hub, on loopback."""

import hashlib
import http.server


class Hub(http.server.ThreadingHTTPServer):
    """Serves one repository. Each commit is a folder."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs, self.requests = {}, {}, []
        self.status = None  # of every answer, if set
        self.is_mirror = False  # whose 404 has no headers
        self.after_download = lambda file: None

    def push(self, folder, ref="main"):
        self.refs[ref] = commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[commit] = folder
        return commit

    def divert(self, request):
        """A hook for an HTTP client, after which no request of its leaves this machine."""
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=self.server_port)


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        revision, _, file = path.partition("/resolve/")[2].partition("/")
        commit = hub.refs.get(revision, revision)
        if hub.status:
            self._answer(hub.status, {"X-Error-Code": "RepoNotFound"} if hub.status == 401 else {})
        elif "/tree/" in path:
            self._answer(200, {}, b"[]")
        elif "/revision/" in path and (revision := path.rpartition("/")[2]) in (*hub.refs, *hub.commits):
            self._answer(200, {}, f'{{"id": "a/model", "sha": "{hub.refs.get(revision, revision)}"}}'.encode())
        elif commit not in hub.commits:
            self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif not (hub.commits[commit] / file).is_file():
            self._answer(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            data = (hub.commits[commit] / file).read_bytes()
            if self.command == "GET":
                hub.after_download(file)
            self._answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data)

    do_HEAD = do_GET

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
