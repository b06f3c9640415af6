"""Times `serve` as its clients see it, and watches its memory: python -m benchmarks.serving demo/dalle"""

import argparse
import re
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks import commands, emoji

CLIENTS, REQUESTS = 8, 1000


def ask(url: str, requests: int, n: int) -> list[float]:
    """The seconds of each request, one after another."""
    with httpx.Client(trust_env=False, timeout=60) as client:
        bodies = ({"prompt": emoji.CAPTIONS[x % len(emoji.CAPTIONS)], "n": n, "guidance": 2} for x in range(requests))
        return [client.post(url, json=body).raise_for_status().elapsed.total_seconds() for body in bodies]


def pictures_a_second(url: str, clients: int, requests: int, n: int) -> float:
    started = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda _: ask(url, requests // clients, n), range(clients)))
    return requests * n / (time.monotonic() - started)


def megabytes(pid: int) -> str:
    return f"{int(Path(f'/proc/{pid}/status').read_text().partition('VmRSS:')[2].split()[0]) / 1000:,.0f}"


def main(model: Path) -> None:
    with subprocess.Popen(commands.words("serve", model, "--port", 0), stderr=subprocess.PIPE, text=True) as server:
        try:
            base = next(found[1] for line in server.stderr if (found := re.search(r"base URL is (\S+)", line)))
            url = f"{base}/images/generations"
            first, *warm = ask(url, 31, 4)
            commands.print_header("Work", "Result")
            commands.print_row("The first request for four pictures", f"{first:.2f} s")
            commands.print_row("Later ones: median, slowest", f"{statistics.median(warm):.2f} s, {max(warm):.2f} s")
            for n in (1, 4):
                one, many = (pictures_a_second(url, clients, 24 * clients, n) for clients in (1, CLIENTS))
                rates = f"{one:.1f}, {many:.1f}: {many / one:.1f}x"
                commands.print_row(f"Pictures a second for one client and for {CLIENTS}, with `n` = {n}", rates)
            sizes = [megabytes(server.pid)]
            for _ in range(5):
                pictures_a_second(url, CLIENTS, REQUESTS // 5, 4)
                sizes.append(megabytes(server.pid))
            commands.print_row(f"Memory after every 200 of {REQUESTS:,} more requests", f"{', '.join(sizes)} MB")
        finally:
            server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the demo's")
    main(parser.parse_args().model)
