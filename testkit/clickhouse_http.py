"""ClickHouse's HTTP interface on chDB, as far as clickhouse-connect uses it. For tests only.

It prints its URL and serves until it is killed. It imports nothing of Fleetlens, so that it can run
on another version of chDB.
"""

import argparse
import base64
import re
import socket
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import chdb

PROXY_MAX_URI_SIZE = 8 * 1024  # nginx's default. A server itself takes 1 MiB
# A server's defaults, which the embedded engine does not apply.
HTTP_MAX_FIELD_VALUE_SIZE = 128 * 1024
HTTP_MAX_FIELDS = 1000
MAX_QUERY_SIZE = 256 * 1024

_TRANSPORT = {
    "query", "database", "query_id", "wait_end_of_query", "client_protocol_version",
    "enable_http_compression", "send_progress_in_http_headers", "http_headers_progress_interval_ms",
    "cancel_http_readonly_queries_on_client_close",
}  # fmt: skip
_INSERT = re.compile(rb"(INSERT INTO \S+(?: \([^)]*\))?) FORMAT (\w+)\n")
_FORMAT = re.compile(r"\sFORMAT (\w+)\s*$")

# A shard of one replica, which the engine takes for itself because of the port.
_SHARD = """<shard><internal_replication>true</internal_replication>
<replica><host>127.0.0.1</host><port>{port}</port></replica></shard>"""
_USERS = """<clickhouse><profiles><default>{profile}</default></profiles>
<users><default><password/><profile>default</profile></default></users></clickhouse>"""


class RefusalError(Exception):
    def __init__(self, code, message):
        super().__init__(f"Code: {code}. DB::Exception: {message}")


def _quoted(text):
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


class Session:
    """Over HTTP the database and the settings come with each request; in chDB they stay."""

    def __init__(self, address):
        self._connection = chdb.connect(address)
        self.database, self.settings = None, {}

    def run(self, sql, output="TabSeparated", parameters=None):
        return self._connection.query(sql, output, params=parameters or {}).bytes()

    def adopt(self, database, settings):
        if database != self.database:
            self.run(f"USE `{database}`")
            self.database = database
        changes = [f"{name} = DEFAULT" for name in self.settings.keys() - settings.keys()]
        changes += [f"{name} = {_quoted(value)}" for name, value in settings.items() - self.settings.items()]
        if changes:
            self.run(f"SET {', '.join(changes)}")
            self.settings = settings


class Engine:
    def __init__(self, directory, cluster, shards, profile):
        directory.mkdir(parents=True, exist_ok=True)
        config = f"<backups><allowed_path>{directory / 'backups'}</allowed_path></backups>"
        if cluster:
            self._held = socket.socket()  # bound and not listening, so the port leads nowhere else
            self._held.bind(("127.0.0.1", 0))
            port = self._held.getsockname()[1]
            members = f"<{cluster}>{_SHARD.format(port=port) * shards}</{cluster}>"
            config += f"<tcp_port>{port}</tcp_port><remote_servers>{members}</remote_servers>"
        if profile:
            (directory / "users.xml").write_text(_USERS.format(profile=profile))
            config += f"<users_config>{directory / 'users.xml'}</users_config>"
        (directory / "config.xml").write_text(f"<clickhouse>{config}</clickhouse>")
        self._address = f"{directory / 'engine'}?config-file={directory / 'config.xml'}"
        self._cluster, self._shards = cluster, shards
        self._idle = [Session(self._address)]
        self._lock = threading.Lock()

    def execute(self, statement, fields):
        parameters = {name[6:]: value for name, value in fields.items() if name.startswith("param_")}
        settings = {k: v for k, v in fields.items() if k not in _TRANSPORT and not k.startswith("param_")}
        if self._shards > 1:  # they share their tables, which would take the second share for a repeat
            settings.pop("insert_deduplication_token", None)
        with self._session(fields.get("database", "default"), settings) as session:
            if insert := _INSERT.match(statement):
                with tempfile.NamedTemporaryFile() as file:
                    file.write(statement[insert.end() :])
                    file.flush()
                    into, form = insert[1].decode(), insert[2].decode()
                    return session.run(f"{into} FROM INFILE {_quoted(file.name)} FORMAT {form}")
            if len(statement) > MAX_QUERY_SIZE:
                raise RefusalError(62, "Max query size exceeded")
            sql = statement.decode()
            if self._cluster and " ON CLUSTER " in sql:
                session.run(f"SELECT formatQuery({_quoted(sql)})")
                sql = self._without_keeper(sql)
            # chDB 4.0 never starts the task that removes dropped tables, so SYNC would wait for ever.
            sql = re.sub(r"^(DROP .*) SYNC$", r"\1", sql)
            output = _FORMAT.search(sql)
            return session.run(sql, output[1] if output else "TabSeparated", parameters)

    def _without_keeper(self, sql):
        """Distributed tables work. Replication and `ON CLUSTER` need Keeper, so they are only parsed."""
        if sql.startswith("SYSTEM SYNC REPLICA"):
            return f"SELECT 1 FROM {sql.split()[-2]} LIMIT 0"
        sql = sql.replace(f" ON CLUSTER `{self._cluster}`", "")
        return re.sub(r"Replicated(\w*MergeTree)\('[^']*', '\{replica\}',? ?", r"\1(", sql)

    @contextmanager
    def _session(self, database, settings):
        with self._lock:
            self._idle.sort(key=lambda each: (each.settings == settings, each.database == database))
            session = self._idle.pop() if self._idle else Session(self._address)
        try:
            session.adopt(database, settings)
            yield session
        finally:
            with self._lock:
                self._idle.append(session)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_one_request(self):
        """The inherited method answers a URL of over 64 kB by itself."""
        try:
            self.raw_requestline = self.rfile.readline()
            self.close_connection = True
            if self.raw_requestline and self.parse_request():
                self._answer(self._body())
        except (ConnectionError, EOFError):
            self.close_connection = True

    def _answer(self, body):
        try:
            self._check_password()
            status, headers, reply = 200, {}, self.server.engine.execute(*self._request(body))
        except Exception as error:
            code = re.search(r"Code: (\d+)", str(error))
            status, reply = 500, str(error).encode()
            headers = {"X-ClickHouse-Exception-Code": code[1] if code else "1001"}
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(reply)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply)

    def _check_password(self):
        given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if given.partition(":")[2] != self.server.password:
            raise RefusalError(516, "Authentication failed")

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self._exactly(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self._exactly(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _exactly(self, size):
        data = self.rfile.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _request(self, body):
        if len(self.path) > PROXY_MAX_URI_SIZE:
            raise RefusalError(1000, "HTTP request URI invalid or too long")
        fields = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        if self.headers.get_content_type() == "multipart/form-data":
            for part in body.split(b"--" + self.headers.get_boundary().encode())[1:-1]:
                head, _, value = part.partition(b"\r\n\r\n")
                fields[re.search(rb' name="([^"]*)"', head)[1].decode()] = value[:-2].decode()
            body = b""
        if len(fields) > HTTP_MAX_FIELDS:
            raise RefusalError(1000, "HTML Form Exception: Too many form fields")
        for name, value in fields.items():
            if len(value.encode()) > HTTP_MAX_FIELD_VALUE_SIZE:
                raise RefusalError(1000, f"HTML Form Exception: Field value too long ({name})")
        return (fields["query"].encode() + b"\n" + body if "query" in fields else body), fields


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--password", default="")
    parser.add_argument("--cluster", help="Also be a cluster of this name, with one server.")
    parser.add_argument("--shards", type=int, default=1, help="Each is that server, and reads all its rows.")
    parser.add_argument("--profile", help="The user's settings, as the XML inside a profile.")
    arguments = parser.parse_args()
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", arguments.port), Handler)
    server.engine = Engine(arguments.directory, arguments.cluster, arguments.shards, arguments.profile)
    server.password = arguments.password
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
