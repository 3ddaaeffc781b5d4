"""Asynchronous training against staleness 0, when slow searches make a step wait as long as it computes.

A search takes a log-normal time, with sigma 0.5. Two short synchronous runs choose its median, and
`wait_over_compute` says how near that came. The ratio is of steps an hour, from first weights to last.
A third side validates at every step, and gives the share of the run in which its generator could not sample.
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

GROUPS = 4  # in a step


class SlowSearch(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, work: Workload) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.work, self.seed, self.median_s = work, 0, 0.0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: SlowSearch

    def do_POST(self) -> None:
        (query,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["queries"]
        # By the query, so that both sides wait as long for the same one.
        time.sleep(self.server.median_s * random.Random(f"{self.server.seed} {query}").lognormvariate(0, 0.5))
        hits = [
            {"document": {"title": hit.title, "text": hit.text}} for hit in self.server.work.search(query)
        ]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"result": [hits]}).encode())

    def log_message(self, *_: object) -> None:
        pass


def measure(staleness: int, seed: int, steps: int, *more: str) -> dict[str, float]:
    server.seed, url = seed, f"http://127.0.0.1:{server.server_port}/retrieve"
    settings = [f"retriever={{kind: remote, url: '{url}', top_k: 1, batch: 1, concurrency: 100}}"]
    settings += [f"flow={{max_staleness: {staleness}, groups_per_step: {GROUPS}}}", "tools.timeout_s=300"]
    settings += [f"run.seed={seed}", f"run.steps={steps}", *more]
    with tempfile.TemporaryDirectory() as scratch:
        trained = train("two-hops", [*work.overrides(Path(scratch)), *settings], Path(scratch))
    lines, seconds = trained.steps, trained.clock[-1]
    return {
        "step_s": seconds / steps,
        "learn_s": fmean(line["time/learn_s"] for line in lines),
        "mean_staleness": fmean(line["flow/staleness_mean"] for line in lines),
        "sampled_again": lines[-1]["flow/stale"] / (steps * GROUPS),
        "share_evaluating": sum(line["time/evaluating_s"] for line in lines) / seconds,
        "share_unable_to_sample": sum(line["time/blocked_s"] for line in lines) / seconds,
    }


if __name__ == "__main__":
    flags = parser(__doc__, rounds=1)
    flags.add_argument("--staleness", type=int, default=4)
    flags.add_argument("--median", type=float, help="of a search, in seconds (default: found by a trial)")
    given, work = begin(flags), Workload()
    steps, server = 2 if given.quick else 16, SlowSearch(work)
    compute_s = measure(0, 0, steps)["step_s"]
    server.median_s = given.median or compute_s / 4
    if not given.median:
        server.median_s *= compute_s / (measure(0, 0, steps // 2)["step_s"] - compute_s)
    validation = "eval={splits: [validation], validation_every: 1, validation_limit: 4}"
    sides = {
        "synchronous": lambda seed: measure(0, seed, steps),
        "overlapped": lambda seed: measure(given.staleness, seed, steps),
        "validating": lambda seed: measure(1, seed, steps // 2, validation),
    }
    found = {
        side: {name: fmean(each[name] for each in rounds) for name in rounds[0]}
        for side, rounds in in_turn(sides, given.rounds).items()
    }
    step_s = found["synchronous"]["step_s"]
    figures = {
        "wait_over_compute": step_s / compute_s - 1,
        "median_search_s": server.median_s,
        "steps": steps,
    }
    report(given, step_s / found["overlapped"]["step_s"], **figures, **found)
