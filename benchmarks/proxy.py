"""What the proxy costs, against going direct in the same run.

    python benchmarks/proxy.py                    # collect-traces --listen
    python benchmarks/proxy.py --serve general    # serve --record, with that predictor
    python benchmarks/proxy.py --requests 5000    # a quick look

The backend is a stand-in on loopback, since a real LLM's own jitter is many times what is being measured. Requests are
streamed OpenAI chats, the proxy's most expensive case: it adds include_usage and filters the reply. Exits 1 on a miss.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from aiohttp import web

ADDED_MS, STREAMS, GROWTH = 2.0, 200, 1.10
PATH = "/v1/chat/completions"


def event(**fields):
    return b"data: %b\n\n" % json.dumps({"id": "chatcmpl-1", "model": "stand-in", **fields}).encode()


TOKEN = event(choices=[{"index": 0, "delta": {"content": " word"}, "finish_reason": None}])
FINISH = event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])


def backend(listener):
    everyone = asyncio.Barrier(STREAMS)

    async def answer(request):
        if request.path != PATH:
            return web.Response(status=404)
        body = await request.json()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for number in range(body["max_tokens"]):
            await response.write(TOKEN)
            if body["together"] and number == 0:
                await everyone.wait()  # proves that all the streams are open at once
            if body["gap_s"]:
                await asyncio.sleep(body["gap_s"])
        usage = event(choices=[], usage={"completion_tokens": body["max_tokens"]}) if "stream_options" in body else b""
        await response.write(FINISH + usage + b"data: [DONE]\n\n")
        return response

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    web.run_app(app, sock=listener, print=None, access_log=None, backlog=1024)


async def stream(session, url, name, tokens, gap_s=0.0, together=False):
    """Milliseconds to the first token and to the end. Every reply is checked byte for byte."""
    messages = [{"role": "user", "content": f"{name} " + "How long should I roast this? " * 33}]
    body = {"model": "stand-in", "messages": messages, "stream": True, "max_tokens": tokens}
    began = time.perf_counter()
    async with session.post(url + PATH, json={**body, "gap_s": gap_s, "together": together}) as response:
        received = await response.content.readany()
        first = time.perf_counter()
        received += await response.content.read()
    assert received == TOKEN * tokens + FINISH + b"data: [DONE]\n\n", received[-200:]
    return (first - began) * 1000, (time.perf_counter() - began) * 1000


def resident_mb(pid):
    status = Path(f"/proc/{pid}/status")
    if status.exists():
        return int(re.search(r"VmRSS:\s*(\d+)", status.read_text())[1]) / 1024
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1024


async def measure(urls, pid, pairs, requests):
    result = {}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        firsts = {way: [] for way in urls}
        for number in range(-20, pairs):  # alternating, so that both see the same machine
            for way, url in urls.items():
                first, _ = await stream(session, url, f"latency-{number}", 3, gap_s=0.001)
                firsts[way] += [first] * (number >= 0)
        result["ttft_p50_ms"] = {way: statistics.median(times) for way, times in firsts.items()}
        result["ttft_p99_ms"] = {way: statistics.quantiles(times, n=100)[98] for way, times in firsts.items()}

        result["stream_p50_ms"] = {}
        for way, url in urls.items():
            streams = (stream(session, url, f"together-{n}", 50 + n % 7, 0.02, True) for n in range(STREAMS))
            result["stream_p50_ms"][way] = statistics.median(whole for _, whole in await asyncio.gather(*streams))

        async def work(numbers):
            for number in numbers:
                await stream(session, urls["proxy"], f"memory-{number}", 3)

        began, result["resident_mb"] = time.perf_counter(), []
        for tenth in range(10):
            numbers = iter(range(requests * tenth // 10, requests * (tenth + 1) // 10))
            await asyncio.gather(*(work(numbers) for _ in range(16)))
            result["resident_mb"].append(round(resident_mb(pid), 1))
        result["requests_per_s"] = requests / (time.perf_counter() - began)
    return result


def count_traces(file):
    """How many there are, and how many of the concurrent streams have theirs, with the right count."""
    total, streams = 0, set()
    with file.open() as lines:
        for trace in map(json.loads, lines):
            total += trace["status"] == "ok"
            phase, _, number = trace["prompt"].split()[0].partition("-")
            if phase == "together" and trace["output_tokens"] == 50 + int(number) % 7:
                streams.add(number)
    return total, len(streams)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--serve", metavar="MODEL", help="measure serve with this predictor")
    parser.add_argument("--pairs", type=int, default=1000, help="requests each way, for the time to first token")
    parser.add_argument("--requests", type=int, default=100_000, help="requests for the memory run")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    direct = f"http://127.0.0.1:{listener.getsockname()[1]}"
    multiprocessing.Process(target=backend, args=(listener,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "traces.jsonl"
        serve = ["serve", "--model", args.serve, "--slots", str(STREAMS), "--record"]
        command = [sys.executable, "-m", "outlen", *(serve if args.serve else ["collect-traces", "--out"]), file]
        command += ["--backend", direct, "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as proxy:
            try:
                said = ""
                while not (match := re.search(r"Listening on (\S+)", said)):
                    said += proxy.stderr.readline() or sys.exit(f"The proxy did not start.\n{said}")
                result = asyncio.run(
                    measure({"direct": direct, "proxy": match[1]}, proxy.pid, args.pairs, args.requests)
                )
            finally:
                proxy.terminate()
                sys.stderr.write(proxy.communicate()[1])
        result["traces"], result["streams_recorded"] = count_traces(file)

    sent = 20 + args.pairs + STREAMS + args.requests
    p50, p99, whole, memory = (result[key] for key in ("ttft_p50_ms", "ttft_p99_ms", "stream_p50_ms", "resident_mb"))
    result["added_ms"] = p50["proxy"] - p50["direct"]
    checks = {
        f"Median time to first token: {p50['direct']:.2f} ms direct, {p50['proxy']:.2f} ms proxied, "
        f"{result['added_ms']:.2f} ms added (at most {ADDED_MS:g}). "
        f"P99: {p99['direct']:.2f} and {p99['proxy']:.2f} ms": result["added_ms"] <= ADDED_MS,
        f"{STREAMS} streams at once, 50 tokens/s each: {result['streams_recorded']} recorded; the median took "
        f"{whole['direct']:.0f} ms direct, {whole['proxy']:.0f} ms proxied": result["streams_recorded"] == STREAMS,
        f"Memory over {args.requests:,} requests at {result['requests_per_s']:,.0f}/s: {memory[0]} MB after a tenth, "
        f"{memory[-1]} MB at the end (at most {GROWTH:g} times)": memory[-1] <= memory[0] * GROWTH,
        f"Traces: {result['traces']:,} of {sent:,}": result["traces"] == sent,
    }
    lines = (f"{'ok  ' if met else 'MISS'} {line}" for line, met in checks.items())
    print(json.dumps(result) if args.json else "\n".join(lines))
    sys.exit(0 if all(checks.values()) else 1)


if __name__ == "__main__":
    main()
