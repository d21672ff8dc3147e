"""An OpenAI-compatible server with known timings and chosen faults:  python mock_server.py --port N [OPTIONS]"""

import argparse
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("-m")
parser.add_argument("-t")
parser.add_argument("--api-key")
parser.add_argument("--ids", default="mock")
parser.add_argument("--first-s", type=float, default=0.0)
parser.add_argument("--chunk-s", type=float, default=0.002)
parser.add_argument("--per-chunk", type=int, default=1)
parser.add_argument("--no-usage", action="store_true")
parser.add_argument("--varies", choices=["always", "cached", "concurrent"])
parser.add_argument("--fault", choices=["hang", "die", "500", "event", "cut", "endless", "whole", "429", "long"])
parser.add_argument("--from-start", type=int, default=1, help="The fault begins at this start of the server.")
parser.add_argument("--folder", type=Path, help="Gets the ids of the processes, and the requests.")
args = parser.parse_args()
seen, active, starts, born_s = [], [], 1, time.monotonic()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def whole(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def event(self, delta=None, finish=None, **fields):
        choices = [{"index": 0, "delta": delta or {}, "finish_reason": finish}] if delta or finish else []
        self.wfile.write(f"data:{json.dumps({'choices': choices, **fields})}\r\n\r\n: ping\r\n\r\n".encode())

    def do_GET(self):
        found = self.path.startswith("/v1/models")
        self.whole(200 if found else 404, {"data": [{"id": name} for name in args.ids.split(",")]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        fault = args.fault if starts >= args.from_start else None
        if time.monotonic() < born_s + 0.15:
            return self.whole(503, {"error": {"message": "Loading model"}})
        if args.api_key and self.headers["authorization"] != f"Bearer {args.api_key}":
            return self.whole(401, {"error": {"message": f"{self.headers['authorization']} is wrong"}})
        if fault == "500" or (fault == "429" and active) or (fault == "long" and len(body["messages"]) > 2):
            return self.whole(
                429 if fault == "429" else 500, {"error": {"message": f"out of luck\nwith {args.api_key}"}}
            )
        if args.folder:
            with (args.folder / "requests").open("a") as file:
                print(json.dumps(body), file=file)
        active.append(self)
        try:
            self.stream(body, fault)
        except ConnectionError:
            return None

    def stream(self, body, fault):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.event({"role": "assistant", "content": ""})
        time.sleep(args.first_s)
        count, messages = body["max_tokens"], body["messages"]
        changed = {"always": len(seen), "cached": messages in seen, "concurrent": len(active) > 1}.get(args.varies, 0)
        seen.append(messages)
        word, per_chunk = [" the", " and", " of"][changed % 3], count if fault == "whole" else args.per_chunk
        for done in range(0, 10**9 if fault == "endless" else count, per_chunk):
            time.sleep(args.chunk_s if done and fault != "endless" else 0)
            self.event({"content": word * per_chunk})
            while fault == "hang":
                self.event()
                time.sleep(0.05)
            if fault == "die":
                print("GGML_ASSERT failed", flush=True)
                os._exit(3)
            if fault == "event":
                self.event(error={"message": "out of memory"})
            if fault == "cut":
                return
        active.remove(self)
        time.sleep(args.first_s)
        self.event(finish="length")
        if not args.no_usage:
            self.event(usage={"completion_tokens": count})
        self.wfile.write(b"data: [DONE]\n\n")


if args.folder:
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    with (args.folder / "pids").open("a") as pids:
        print(os.getpid(), helper.pid, file=pids)
    starts = len((args.folder / "pids").read_text().splitlines())
ThreadingHTTPServer(("127.0.0.1", args.port), Handler).serve_forever()
