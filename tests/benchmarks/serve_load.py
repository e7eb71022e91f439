"""Load on `graftwork serve`: one client, then many, each asking again as soon as it is answered.

    python tests/benchmarks/serve_load.py RUN [--seconds 60] [--clients 32] [KEY=VALUE...]

The server is started here, on loopback. Exits with 1 after any error, growth in memory, or a gain below --gain.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import psutil

WORDS = "what who when where which how did was is the of in a city river team year first largest built won called"
DIGITS = "zero one two three four five six seven eight nine"
ALLOWED_GROWTH = 0.05


@dataclass
class Phase:
    latencies: list = field(default_factory=list)
    errors: list = field(default_factory=list)
    megabytes: list = field(default_factory=list)
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    @property
    def rate(self):
        return len(self.latencies) / self.seconds


async def exchange(reader, writer, path, body=None):
    """HTTP by hand: a client library would take a large share of the cores that the server runs on."""
    payload = b"" if body is None else json.dumps(body).encode()
    head = f"{'POST' if payload else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload)
    answer = (await reader.readuntil(b"\r\n\r\n")).lower()
    length = int(answer.partition(b"content-length:")[2].split()[0])
    return int(answer.split()[1]), await reader.readexactly(length)


async def client(port, requests, until, phase):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        while (began := time.perf_counter()) < until:
            status, answer = await asyncio.wait_for(exchange(reader, writer, *next(requests)), 120)
            if status == 200:
                phase.latencies.append(time.perf_counter() - began)
            else:
                phase.errors.append(f"{status} {answer[:200].decode(errors='replace')}")
    except (OSError, EOFError) as error:
        phase.errors.append(repr(error))
    finally:
        writer.close()


async def load(server, port, requests, clients, seconds):
    phase, began, cpu = Phase(), time.perf_counter(), sum(server.cpu_times()[:2])
    running = asyncio.gather(*(client(port, requests, began + seconds, phase) for _ in range(clients)))
    while not running.done():
        await asyncio.wait([running], timeout=min(0.5, seconds / 20))
        phase.megabytes.append(server.memory_info().rss / 1e6)
    running.result()
    phase.seconds, phase.cpu_seconds = time.perf_counter() - began, sum(server.cpu_times()[:2]) - cpu
    return phase


def make_requests(output, rows_file):
    if rows_file:
        rows = [json.loads(line) for line in rows_file.read_text(encoding="utf-8").splitlines() if line.strip()]
        return itertools.cycle([("/predict", {"rows": [row]}) for row in rows])
    draw = random.Random(0)
    if output == "audio":
        texts = (draw.choice(DIGITS.split()) for _ in itertools.count())
        return (("/v1/audio/speech", {"input": text, "response_format": "wav"}) for text in texts)
    texts = (" ".join(draw.choices(WORDS.split(), k=draw.randint(6, 14))) + "?" for _ in itertools.count())
    if output == "embedding":
        return (("/v1/embeddings", {"input": text, "encoding_format": "base64"}) for text in texts)
    return (("/predict", {"text": text}) for text in texts)


async def measure(server, port, args):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    health = json.loads((await exchange(reader, writer, "/health"))[1])
    writer.close()
    requests = make_requests(health["output"], args.rows)
    print(f"{health['task']}, {next(requests)[0]}, one row a request")
    plan = [
        (args.clients, args.seconds / 12),
        (1, args.seconds / 3),
        (args.clients, args.seconds),
    ]  # the first warms up
    return [await load(server, port, requests, clients, seconds) for clients, seconds in plan]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("options", nargs="*", help="for the server, such as speaker=NAME")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--gain", type=float, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=Path, help="JSON lines for /predict, in place of synthetic questions or digits")
    args = parser.parse_intermixed_args()

    command = [sys.executable, "-m", "graftwork", "serve", args.run, "--port", "0", "--device", args.device]
    with psutil.Popen([*command, *args.options], stdout=subprocess.PIPE, text=True) as server:
        try:
            port = urlsplit(server.stdout.readline().strip()).port or sys.exit("The server did not start.")
            warm_up, one, many = asyncio.run(measure(server, port, args))
        finally:
            server.terminate()

    errors = warm_up.errors + one.errors + many.errors
    print(f"  errors: {len(errors)}", *errors[:1])
    if min(len(one.latencies), len(many.latencies)) < 2:
        sys.exit("Too few answers to measure.")
    for clients, phase in ((1, one), (args.clients, many)):
        cuts = [1000 * cut for cut in statistics.quantiles(phase.latencies, n=100, method="inclusive")]
        print(
            f"  {clients:3} at once: {len(phase.latencies):,} answers, {phase.rate:.1f}/s; "
            f"latency p50 {cuts[49]:.0f} ms, p95 {cuts[94]:.0f}, p99 {cuts[98]:.0f}, "
            f"max {1000 * max(phase.latencies):.0f}; CPU {1000 * phase.cpu_seconds / len(phase.latencies):.1f} ms each"
        )
    quarter = max(1, len(many.megabytes) // 4)
    early, late = statistics.median(many.megabytes[:quarter]), statistics.median(many.megabytes[-quarter:])
    print(
        f"  memory: {early:.0f} MB in the first quarter, {late:.0f} MB in the last, at most {max(many.megabytes):.0f}"
    )
    met = not errors and late <= early * (1 + ALLOWED_GROWTH) and many.rate >= args.gain * one.rate
    print(f"  throughput: x{many.rate / one.rate:.2f} of one client's. The bar is {'met' if met else 'NOT met'}.")
    sys.exit(not met)


if __name__ == "__main__":
    main()
