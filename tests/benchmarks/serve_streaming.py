"""How soon the first audio of six sentences arrives from `graftwork serve RUN`, beside the whole answer."""

import argparse
import json
import subprocess
import sys
import time

import harness
import httpx

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    lines = (harness.SHARED_DATA / "sentences/unseen.jsonl").read_text("utf-8").splitlines()[:6]
    asked = {"model": "any", "voice": "default", "input": " ".join(json.loads(line)["text"] for line in lines)}
    command = [sys.executable, "-m", "graftwork", "serve", parser.parse_args().run, "--port", "0"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        httpx.Client(trust_env=False) as client,
    ):
        try:
            url = server.stdout.readline().strip() + "/v1/audio/speech"
            for format in ("mp3", "wav", "opus", "pcm"):
                rounds = []
                for _ in range(5):
                    began = time.perf_counter()
                    with client.stream("POST", url, json=asked | {"response_format": format}, timeout=600) as answer:
                        times = [time.perf_counter() - began for _ in answer.raise_for_status().iter_raw()]
                    rounds.append(times)
                shares, wholes = [each[0] / each[-1] for each in rounds], [each[-1] for each in rounds]
                print(f"{format:<5} first audio at {harness.spread(shares)} of {harness.spread(wholes)} s")
        finally:
            server.terminate()
