"""Batch files, the command that runs them, and a server that answers as a test tells it to."""

import asyncio
import contextlib
import json

from aiohttp import web

from support.rest import CHAT
from triptych_cli import batch, main

USAGE = {"prompt_tokens": 10, "completion_tokens": 2, "prompt_tokens_details": {"text_tokens": 6, "image_tokens": 4}}


def line(name, url=CHAT, **body):
    """A request whose body tells the mock its name."""
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": {"user": name} | body})


def refusal(status, code="refused", **headers):
    error = {"error": {"message": f"No: {code}.", "code": code}}
    return web.json_response(error, status=status, headers={name.replace("_", "-"): headers[name] for name in headers})


class Files:
    """A batch's input and output."""

    def __init__(self, folder):
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"

    def write(self, *lines):
        self.input.write_text("".join(f"{each}\n" for each in lines))

    def fill(self, count):
        """Writes so many good lines, and returns their names, which are sorted."""
        names = [f"r{number:03}" for number in range(count)]
        self.write(*map(line, names))
        return names

    def arguments(self, url, *flags):
        return list(map(str, ["batch", "-i", self.input, "-o", self.output, "--url", url, *flags]))

    async def run(self, url, *flags):
        """Returns the exit status, unless the run stops with a StartupError."""

        def run():
            try:
                batch.run(main.parse(self.arguments(url, *flags)))
            except SystemExit as end:
                return end.code
            return 0

        return await asyncio.to_thread(run)

    def results(self):
        return [json.loads(text) for text in self.output.read_text().splitlines()]

    def answered(self):
        return sorted(result["custom_id"] for result in self.results() if result["error"] is None)


class Mock:
    """A server. `answer(name, request)` may give a response in place of the usual one, or wait."""

    def __init__(self):
        self.port = 0
        self.seen = []
        self.open = 0
        self.most_open = 0
        self.capacity = None
        self.key = None
        self.answer = lambda name, request: asyncio.sleep(0)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @contextlib.asynccontextmanager
    async def running(self):
        app = web.Application(client_max_size=1 << 30)
        app.add_routes([web.get("/v1/{what}", self._describe), web.post(CHAT, self._complete)])
        runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", self.port).start()
        self.port = runner.addresses[0][1]
        try:
            yield self
        finally:
            await runner.cleanup()

    def _refuses_key(self, request):
        return self.key and request.headers.get("Authorization") != f"Bearer {self.key}"

    async def _describe(self, request):
        if self._refuses_key(request):
            return refusal(401, "invalid_api_key")
        reply = {"models": {"data": [{"id": "mock"}]}, "capacity": self.capacity}.get(request.match_info["what"])
        return web.json_response(reply) if reply else refusal(404)

    async def _complete(self, request):
        if self._refuses_key(request):
            return refusal(401, "invalid_api_key")
        body = json.loads(await request.content.read())
        name, model = body["user"], body.get("model", "mock")
        del body
        self.seen.append(name)
        if model != "mock":
            return refusal(404, "model_not_found")
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            response = await self.answer(name, request)
        finally:
            self.open -= 1
        return web.json_response({"for": name, "usage": USAGE}) if response is None else response
