"""A stand-in for Ollama that only sleeps: a queue and one slot for each LLM, and a prompt cache of one entry a slot.

It shares no code with outlen's scheduler. A request's `options.seed` is the length of its answer.
"""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

PREFILL_PER_S, OUTPUT_PER_S = 150, 40  # tokens: an 8B model on a small GPU or a fast CPU
SETUP_S = 0.1  # before a request needs its slot
LLMS = ("first", "second")  # both are loaded


class MockOllama:
    def __init__(self, speedup: float) -> None:
        self._speedup = speedup
        self._slots: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._cached: dict[str, str] = defaultdict(str)

    async def listing(self, request: web.Request) -> web.Response:
        return web.json_response({"version": "0.0.0", "models": [{"name": f"{name}:latest"} for name in LLMS]})

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body, arrived = await request.json(), time.monotonic()
        llm, tokens = body["model"], body["options"]["seed"]
        text = "".join(message["content"] for message in body["messages"])
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await asyncio.sleep(SETUP_S / self._speedup)
        async with self._slots[llm]:
            pairs = zip(text, self._cached[llm], strict=False)
            same = next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(text), len(self._cached[llm])))
            self._cached[llm] = text
            prefill_s = (1 + (len(text) - same) / 4) / PREFILL_PER_S / self._speedup
            output_s = tokens / OUTPUT_PER_S / self._speedup
            await asyncio.sleep(prefill_s)
            await response.prepare(request)
            await response.write(b'{"message": {"role": "assistant", "content": "word"}, "done": false}\n')
            await asyncio.sleep(output_s)
        seconds = {"total": time.monotonic() - arrived, "load": 0, "prompt_eval": prefill_s, "eval": output_s}
        last = {"model": llm, "done": True, "done_reason": "stop", "eval_count": tokens}
        last |= {"prompt_eval_count": len(text) // 4 + 1}  # as on Ollama, cached tokens are not told apart
        last |= {f"{name}_duration": round(value * 1e9) for name, value in seconds.items()}
        await response.write(json.dumps(last).encode() + b"\n")
        return response


@asynccontextmanager
async def mock_ollama(speedup: float) -> AsyncIterator[str]:
    """Yields its address."""
    mock, app = MockOllama(speedup), web.Application()
    app.add_routes([web.post("/api/chat", mock.chat), web.get("/api/{name}", mock.listing)])
    async with listening(app) as url:
        yield url


@asynccontextmanager
async def listening(app: web.Application) -> AsyncIterator[str]:
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
