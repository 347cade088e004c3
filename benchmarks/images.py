"""How soon a reply about an image begins, and how long other streams pause meanwhile.

    python benchmarks/images.py MODEL [--side 1024] [--runs 5]

Each image is new, and is sent as a JPEG to a real server: first to an idle one, and then beside a
running stream, whose longest gap between two chunks is noted. A follow-up has the same image, and
another question. A MODEL that does not exist is written first, in Qwen2.5-VL-7B's shape.
"""

import argparse
import os
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httpx
from make_vision_model import write_vision_model
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.images import data_url, saved
from tests.server import running_server


def new_image(side):
    blurred = Image.frombytes("RGB", (64, 64), os.urandom(3 * 64 * 64)).resize((side, side))
    return {"type": "image_url", "image_url": {"url": data_url(saved(blurred, "JPEG"))}}


def seconds_to_answer(server, image, question="What is this?"):
    content = [image, {"type": "text", "text": question}]
    start = time.perf_counter()
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    server.request("/v1/chat/completions", body)
    return time.perf_counter() - start


def longest_pause(server, image):
    """Of a stream that runs for as long as the image takes."""
    arrivals, running, done = [], threading.Event(), threading.Event()

    def stream():
        body = {"prompt": "Once", "max_tokens": 30_000, "ban_eos_token": True, "stream": True}
        url = f"{server.url}/v1/completions"
        with httpx.stream("POST", url, json=body, timeout=None, trust_env=False) as response:
            running.set()
            for _ in response.raise_for_status().iter_raw():
                arrivals.append(time.perf_counter())
                if done.is_set():
                    break

    (thread := threading.Thread(target=stream)).start()
    running.wait()
    seconds_to_answer(server, image)
    done.set()
    thread.join()
    return max(later - earlier for earlier, later in pairwise(arrivals))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--side", type=int, default=1024, help="Of the image, in pixels.")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if not args.model.exists():
        write_vision_model(args.model)

    with (
        TemporaryDirectory() as folder,
        running_server(Path(folder), args.model.absolute(), vision=True) as server,
    ):
        images = [new_image(args.side) for _ in range(2 * args.runs + 1)]
        first, idle, busy = images[:1], images[1::2], images[2::2]
        results = {
            "First token, the first image": [seconds_to_answer(server, each) for each in first],
            "First token, later images": [seconds_to_answer(server, each) for each in idle],
            "First token, a follow-up": [seconds_to_answer(server, each, "Why?") for each in idle],
            "A stream's longest pause": [longest_pause(server, each) for each in busy],
        }
    for name, seconds in results.items():
        print(f"{name}: {1000 * median(seconds):.0f} ms, and {1000 * max(seconds):.0f} at worst")


if __name__ == "__main__":
    main()
