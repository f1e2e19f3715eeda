"""A stand-in for the Kubernetes API, whose objects a test sets. tests/k8s has a real cluster."""

import json
import threading
import uuid
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


def timestamp(seconds_from_now=0):
    return (datetime.now(UTC) + timedelta(seconds=seconds_from_now)).strftime("%Y-%m-%dT%H:%M:%SZ")


class ScriptedCluster:
    """It lists and watches any kind, across namespaces."""

    def __init__(self):
        self.changed = threading.Condition()
        # The path of a kind, the type of a change, and the object. A version counts these.
        self.history = []
        self.is_closed = False

    def make(self, kind, namespace, name, owner=None, *, metadata=None, **fields):
        """`kind` is an API version and a name, with a space between."""
        api_version, kind = kind.split()
        own = {"namespace": namespace, "name": name, "uid": str(uuid.uuid4())}
        own |= {"creationTimestamp": timestamp(), **(metadata or {})}
        if owner:
            reference = {key: owner[key] for key in ("apiVersion", "kind")}
            reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
            own["ownerReferences"] = [{**reference, "controller": True}]
        made = {"apiVersion": api_version, "kind": kind, "metadata": own, **fields}
        return self.change(made, "ADDED")

    def change(self, found, event="MODIFIED", **fields):
        found |= fields
        root = "api" if found["apiVersion"] == "v1" else "apis"
        path = f"/{root}/{found['apiVersion']}/{found['kind'].lower()}s"
        with self.changed:
            found["metadata"]["resourceVersion"] = str(len(self.history) + 1)
            self.history.append((path, event, json.loads(json.dumps(found))))
            self.changed.notify_all()
        return found

    def delete(self, found):
        self.change(found, "DELETED")

    def listing(self, path):
        with self.changed:
            latest = {o["metadata"]["uid"]: (e, o) for p, e, o in self.history if p == path}
            items = [found for event, found in latest.values() if event != "DELETED"]
            return {"items": items, "metadata": {"resourceVersion": str(len(self.history))}}

    def events(self, path, version):
        while True:
            with self.changed:
                self.changed.wait_for(lambda v=version: self.is_closed or len(self.history) > v)
                if self.is_closed:
                    return
                of_path, event, found = self.history[version]
            version += 1
            if of_path == path:
                yield {"type": event, "object": found}


@contextmanager
def scripted_cluster(kubeconfig):
    """Writes the file `kubeconfig`, which leads to the cluster that this yields."""
    cluster = ScriptedCluster()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            query = parse_qs(url.query)
            self.send_response(200)
            self.end_headers()
            if "watch" in query:
                answers = cluster.events(url.path, int(query["resourceVersion"][0]))
            else:
                answers = [cluster.listing(url.path)]
            with suppress(ConnectionError):
                for answer in answers:
                    self.wfile.write(json.dumps(answer).encode() + b"\n")

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": address}}],
            "users": [{"name": "a", "user": {"token": "any"}}],
        }
        kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield cluster
        finally:
            with cluster.changed:
                cluster.is_closed = True
                cluster.changed.notify_all()
            server.shutdown()
