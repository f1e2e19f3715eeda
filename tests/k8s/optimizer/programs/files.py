"""Serves the variable FILES, a JSON object of paths. A text that starts with / is a redirect."""

import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer

FILES = json.loads(os.environ["FILES"])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        text = FILES[self.path]
        self.send_response(302 if text.startswith("/") else 200)
        if text.startswith("/"):
            self.send_header("Location", text)
        self.end_headers()
        self.wfile.write(text.encode())


HTTPServer(("", 8000), Handler).serve_forever()
