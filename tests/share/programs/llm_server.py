"""Streams completions as vLLM and llama-server do. Its model file names a way to misbehave."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def after(*flags):
    return next(sys.argv[index + 1] for index, word in enumerate(sys.argv) if word in flags)


FAULT = Path(after("serve", "--model")).read_text()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert request["model"] == after("--served-model-name", "--alias")
        self.send_response(200)
        self.end_headers()
        drift = FAULT == "drifts" and "SLUICE_PRIORITY" in os.environ
        tokens = request["prompt"][drift:][: request["max_tokens"]]
        events = [{"choices": [{"text": text}]} for text in [*(f" t{one}" for one in tokens), ""]]
        if FAULT == "fails":
            events[3:] = [{"error": "out of blocks"}]
        for event in [*map(json.dumps, events), "[DONE]"]:
            self.wfile.write(f"data: {event}\n\n".encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 128


assert after("--host") == "127.0.0.1" and os.environ["VLLM_NO_USAGE_STATS"] == "1"
if FAULT == "dies":
    sys.exit("no such architecture")
Server((after("--host"), int(after("--port"))), Handler).serve_forever()
