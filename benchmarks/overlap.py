"""Asynchronous training against staleness 0, when a search takes a log-normal time: median 1 s, sigma 1.

The ratio is of steps an hour.
"""

import json
import random
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean

from sides import begin, in_turn, parser, report
from training import train
from workload import Workload


class SlowSearch(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, work: Workload) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.work, self.seed = work, 0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: SlowSearch

    def do_POST(self) -> None:
        (query,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["queries"]
        # By the query, so that both sides wait as long for the same one.
        time.sleep(random.Random(f"{self.server.seed} {query}").lognormvariate(0, 1))
        hits = [
            {"document": {"title": hit.title, "text": hit.text}} for hit in self.server.work.search(query)
        ]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"result": [hits]}).encode())

    def log_message(self, *_: object) -> None:
        pass


def measure(staleness: int, seed: int) -> dict[str, float]:
    server.seed, url = seed, f"http://127.0.0.1:{server.server_port}/retrieve"
    settings = [f"retriever={{kind: remote, url: '{url}', top_k: 1, batch: 1, concurrency: 100}}"]
    settings += [f"flow.max_staleness={staleness}", f"run.seed={seed}", f"run.steps={steps}"]
    with tempfile.TemporaryDirectory() as scratch:
        trained = train("quickstart", [*work.overrides(Path(scratch)), *settings], Path(scratch))
        ages = [
            n - 1 - group.oldest_version() for n in range(1, steps + 1) for group in trained.run.groups(n)
        ]
        weights = dict(trained.run.checkpoints()[-1].weights())
        return {
            "seconds": trained.clock[-1],
            "stale_share": fmean(age > 0 for age in ages),
            "mean_staleness": fmean(ages),
            "sampled_again": trained.steps[-1]["flow/stale"] / len(ages),
            "exact_match": work.exact_match(weights, 8 if given.quick else None),
        }


if __name__ == "__main__":
    flags = parser(__doc__, rounds=2)
    flags.add_argument("--staleness", type=int, default=4)
    given, work = begin(flags), Workload()
    steps, server = 2 if given.quick else 8, SlowSearch(work)
    sides = {
        "synchronous": lambda seed: measure(0, seed),
        "overlapped": lambda seed: measure(given.staleness, seed),
    }
    found = {}
    for side, rounds in in_turn(sides, given.rounds).items():
        found[side] = {name: fmean(each[name] for each in rounds) for name in rounds[0]}
        found[side]["steps_an_hour"] = 3600 * steps / found[side]["seconds"]
    report(given, found["synchronous"]["seconds"] / found["overlapped"]["seconds"], steps=steps, **found)
