"""A gateway in the test's process, and chat bodies for it."""

import contextlib
import json

import httpx
from prometheus_client.parser import text_string_to_metric_families

from support.calls import File
from support.pictures import data_url
from triptych_common.settings import GatewaySettings
from triptych_gateway import server

CHAT = "/v1/chat/completions"


@contextlib.asynccontextmanager
async def running_gateway(*llm_addresses, **settings):
    async with (
        server.running(GatewaySettings(port=0, llm=llm_addresses, **settings)) as port,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        yield client


def image(source, detail="high"):
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def _part(part):
    if isinstance(part, File):
        return {"type": f"{part.modality}_url", f"{part.modality}_url": {"url": data_url(part.data)}}
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return image(part) if isinstance(part, bytes) else part


def body(*parts, **fields):
    """A greedy chat of one user message, whose parts are strings, image files, Files or ready dictionaries."""
    content = [_part(part) for part in parts]
    usual = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    return {"messages": [{"role": "user", "content": content}], **usual, **fields}


def events(response):
    """A whole stream's server-sent events, parsed."""
    *lines, rest = response.text.split("\n\n")
    assert rest == "" and all(line.startswith("data: ") for line in lines)
    return [line[6:] if line == "data: [DONE]" else json.loads(line[6:]) for line in lines]


def error_of(response, status):
    """The error object of a response, which must have that status and OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


async def scrape(http, prefix="triptych"):
    """Gives a function that sums the samples of one name with the given labels."""
    text = (await http.get("/metrics")).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def total(name, **labels):
        found = [each for each in samples if each.name == f"{prefix}:{name}" and labels.items() <= each.labels.items()]
        assert found, name
        return sum(each.value for each in found)

    return total


async def answer(http, *parts, route=CHAT, **fields):
    response = await http.post(route, json=body(*parts, "Well?", logprobs=True, **fields))
    assert response.status_code == 200, response.text
    return response.json()
