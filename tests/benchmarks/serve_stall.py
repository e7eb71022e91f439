"""Whether one client can hold up `graftwork serve`: heavy, malformed and stalled requests, beside a short one.

    python tests/benchmarks/serve_stall.py RUN [--seconds 8] [KEY=VALUE...]

RUN gives embeddings or speech. Each case has a new server, on loopback. During and after it another client asks again
and again. Exits with 1 if that client is refused or waits two seconds, if the server grows by 200 MB, or
if SIGTERM in the middle of heavy work does not end the server within its grace time.
"""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time

import httpx
import psutil

MOST_SECONDS, MOST_MEGABYTES, GRACE = 2, 200, 8
BODY = 2 * 2**20 - 100


def post(body, missing=0):
    """The bytes of a request, short of its last `missing`."""
    payload = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    head = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(payload) + missing}\r\n\r\n".encode() + payload


def make_cases(output, word, has_steps):
    """By name, what is sent on each connection."""
    sentence = " ".join([word] * (100 // (len(word) + 1))) + ". "
    if output == "audio":
        heavy = {"rows": [sentence * (4096 // len(sentence))] * 8, "options": {"steps": 1000} if has_steps else {}}
        many = {"rows": [sentence] * 64}
    else:
        heavy = {"rows": [sentence * (32_768 // len(sentence))] * 60}
        many = {"rows": [sentence * 9] * 2048}
    return {
        "2 MB of numbers as rows": [post({"rows": [1] * (BODY // 2)})],
        "2 MB of empty objects as rows": [post({"rows": [{}] * (BODY // 3)})],
        "2 MB of lists in one row": [post({"rows": [{"text": [[]] * (BODY // 3)}]})],
        "2 MB of fields in one row": [post({"rows": [{str(number): 1 for number in range(BODY // 11)}]})],
        "as many fields as are allowed": [post({"rows": [dict.fromkeys(range(3900), 1)] * 59})],
        "2 MB of unknown fields": [post({str(number): 1 for number in range(BODY // 11)})],
        "72 stalled uploads": [post(b'{"text"', missing=10)] * 72,
        "200 stalled uploads of 2 MB": [post(b" " * BODY, missing=10)] * 200,
        "200 half headers": [b"POST /predict HTTP/1.1\r\nHo"] * 200,
        "as many rows as the queue holds": [post(many)],
        "the longest rows": [post(heavy)],
    }


@contextlib.contextmanager
def sending(address, requests):
    """Sends from a thread, never reads, and leaves at the end."""
    connections = []

    def send():
        for request in requests:
            connections.append(socket.create_connection(address, timeout=60))
            with contextlib.suppress(ConnectionError):
                connections[-1].sendall(request)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        sender.join()
        for connection in connections:
            connection.close()


def slowest_answer(http, word, seconds):
    slowest, until = 0.0, time.perf_counter() + seconds
    while (began := time.perf_counter()) < until:
        http.post("/predict", json={"text": word}).raise_for_status()
        slowest = max(slowest, time.perf_counter() - began)
        time.sleep(0.1)
    return slowest


@contextlib.contextmanager
def megabytes_of(server):
    readings, done = [server.memory_info().rss / 1e6], threading.Event()

    def watch():
        while not done.wait(0.02):
            readings.append(server.memory_info().rss / 1e6)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()


@contextlib.contextmanager
def new_server(args):
    """Memory that one case has freed would hide the growth in the next."""
    command = [sys.executable, "-m", "graftwork", "serve", args.run, "--port", "0", "--grace", str(GRACE)]
    command += ["--device", args.device, "--precision", args.precision, *args.options]
    with (
        tempfile.TemporaryFile("w+") as messages,
        psutil.Popen(command, stdout=subprocess.PIPE, stderr=messages, text=True) as server,
    ):
        try:
            if not (url := server.stdout.readline().strip()):
                messages.seek(0)
                sys.exit(messages.read())
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                yield server, http, (http.base_url.host, http.base_url.port)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.kill()


def measure(args):
    with new_server(args) as (server, http, address):
        health = http.get("/health").json()
        has_steps = "`steps`" in http.get("/openapi.json").json()["info"]["description"]
        cases = make_cases(health["output"], args.word, has_steps)
        print(f"{health['task']}: alone, the short request takes at most {slowest_answer(http, args.word, 2):.2f} s")
        with sending(address, [*cases["72 stalled uploads"], *cases["the longest rows"]]):
            time.sleep(1)
            began = time.perf_counter()
            server.terminate()
            code = server.wait(60)
            seconds = time.perf_counter() - began
    print(f"SIGTERM during the longest rows and stalled uploads: exit {code} after {seconds:.1f} s of {GRACE}")
    met = code == 143 and seconds < GRACE

    print(f"{'':34}{'during':>9}{'after':>9}{'growth':>10}  rows left")
    for name, requests in cases.items():
        if args.only not in name:
            continue
        with new_server(args) as (server, http, address), megabytes_of(server) as readings:
            with sending(address, requests):
                during = slowest_answer(http, args.word, args.seconds)
            after = slowest_answer(http, args.word, 2)
            health = http.get("/health").json()
        growth, left = max(readings) - readings[0], health["waiting"] + health["running"]
        print(f"{name:34}{during:7.2f} s{after:7.2f} s{growth:7.0f} MB  {left}", flush=True)
        met = met and max(during, after) < MOST_SECONDS and growth < MOST_MEGABYTES and not left
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("options", nargs="*", help="for the server, such as speaker=NAME")
    parser.add_argument("--seconds", type=float, default=8, help="of each case")
    parser.add_argument("--word", default="seven", help="the short request; long texts repeat it")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--only", default="", help="the cases whose name holds this")
    met = measure(parser.parse_intermixed_args())
    print("The bar is met." if met else "The bar is NOT met.")
    sys.exit(not met)


if __name__ == "__main__":
    main()
