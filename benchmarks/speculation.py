"""How much sooner drafts decode an answer, on real weights. It fails if an answer differs from the one with no drafts.

    python benchmarks/speculation.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--pairs 3] [--only predicted]

The LLM service runs in this process. Each figure is the median of alternating pairs, with drafts and without.
"""

import argparse
import contextlib
import json
import statistics
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple
from unittest import mock

from triptych_cli.process import configure_process

configure_process("bench", "warning")  # As a service does, before torch is imported.

import uvloop  # noqa: E402
from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

from triptych.v1 import llm_pb2 as pb  # noqa: E402
from triptych.v1 import llm_pb2_grpc  # noqa: E402
from triptych_common.models.hub import checkpoint_of  # noqa: E402
from triptych_common.rpc import channels  # noqa: E402
from triptych_common.settings import MIB, LlmSettings  # noqa: E402
from triptych_llm import server  # noqa: E402
from triptych_llm.engine.sequence_state import SequenceState  # noqa: E402

NGRAMS = {"method": "ngram", "num_speculative_tokens": 5}
STORY = "Write a long story about a lighthouse keeper."
ESSAY = "Explain why the sky is blue, and why sunsets are red."
PASSAGE = (
    "The harbour office opens at six, when the first boats come back with the night's catch. Each skipper reports the "
    "weight of his fish, and pays a fee for every crate that he lands. The clerk writes the figures in a green book, "
    "which goes to the town hall on Fridays. In winter the office closes at noon, because few boats go out in the "
    "storms. Visitors who want a mooring must show their papers and pay for one week in advance."
)
CODE = """def summarize(orders, tax_rate):
    total = 0
    for order in orders:
        if order.status == "cancelled":
            continue
        total += order.price * order.quantity
    tax = round(total * tax_rate, 2)
    return {"count": len(orders), "net": total, "tax": tax, "gross": total + tax}
"""
PERSON = "Maria Lopez, 34, is a nurse in Madrid, Spain. She has 2 children, rents her flat and has worked for 9 years."
FIELDS = {
    "customer_full_legal_name": "string",
    "customer_age_in_years": "integer",
    "current_occupation_title": "string",
    "city_of_primary_residence": "string",
    "country_of_primary_residence": "string",
    "number_of_dependent_children": "integer",
    "owns_primary_residence": "boolean",
    "total_years_of_work_experience": "integer",
}


class Workload(NamedTuple):
    request: pb.GenerateRequest
    predict: Callable[[str], str] | None = None  # From the answer.
    uses_ngrams: bool = False


class Answer(NamedTuple):
    token_ids: list[int]
    text: str
    decode_ms: float


def chat(text: str, max_tokens: int, ignore_eos: bool = False, **fields: Any) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        messages=[pb.Message(role=pb.ROLE_USER, content=[pb.Part(text=text)])],
        stopping=pb.Stopping(max_tokens=max_tokens, ignore_eos=ignore_eos),
        **{"sampling": pb.Sampling(temperature=0)} | fields,
    )


def with_other_words(answer: str) -> str:
    return " ".join("other" if number % 40 == 39 else word for number, word in enumerate(answer.split(" ")))


def workloads() -> dict[str, Workload]:
    properties = {name: {"type": kind} for name, kind in FIELDS.items()}
    schema = {"type": "object", "properties": properties, "required": list(FIELDS), "additionalProperties": False}
    form = pb.ResponseFormat(json_schema=json.dumps(schema))
    # A small model's greedy answers soon repeat themselves, which would flatter n-grams.
    varied = pb.Sampling(temperature=0.8, seed=1)
    return {
        "predicted, but for every 40th word": Workload(chat(STORY, 192, True), with_other_words),
        "predicted wrongly": Workload(chat(STORY, 96, True), lambda _: PASSAGE),
        "JSON with long keys": Workload(chat(f"Describe this person as JSON. {PERSON}", 192, response_format=form)),
        "n-grams, quoting": Workload(chat(f"Repeat this text exactly:\n\n{PASSAGE}", 96), uses_ngrams=True),
        "n-grams, editing code": Workload(chat(f"Rename total to subtotal:\n\n{CODE}", 96), uses_ngrams=True),
        "n-grams, free writing": Workload(chat(ESSAY, 96, True, sampling=varied), uses_ngrams=True),
    }


@contextlib.asynccontextmanager
async def running(model: str, uses_ngrams: bool) -> AsyncIterator[Any]:
    config = NGRAMS if uses_ngrams else None
    settings = LlmSettings(model=model, port=0, kv_cache_memory=128 * MIB, speculative_config=config)
    async with (
        server.running(settings, checkpoint_of(settings)) as port,
        channels.open_channel(f"127.0.0.1:{port}") as channel,
    ):
        yield llm_pb2_grpc.LlmServiceStub(channel)


async def generate(stub: Any, request: pb.GenerateRequest) -> Answer:
    events = [event async for event in stub.Generate(request)]
    token_ids = [token_id for event in events for token_id in event.delta.token_ids]
    return Answer(token_ids, "".join(event.delta.text for event in events), events[-1].finished.timings.decode_ms)


async def generate_plainly(stub: Any, request: pb.GenerateRequest) -> Answer:
    with mock.patch.object(SequenceState, "draft_with"):
        return await generate(stub, request)


async def draft_counts(stub: Any) -> list[float]:
    """The tokens that were accepted so far, and those that were drafted."""
    text = (await stub.Metrics(pb.LlmServiceMetricsRequest())).text
    totals = {each.name: sum(sample.value for sample in each.samples) for each in text_string_to_metric_families(text)}
    return [totals[f"spec_decode_num_{kind}_tokens"] for kind in ("accepted", "draft")]


async def measure(stub: Any, name: str, workload: Workload, num_pairs: int) -> bool:
    """Prints the workload's line, and says whether its answers were all equal."""
    before = await draft_counts(stub)
    ratios = []
    is_same = True
    for _ in range(num_pairs):
        plain = await generate_plainly(stub, workload.request)
        request = pb.GenerateRequest(prediction=workload.predict(plain.text) if workload.predict else None)
        request.MergeFrom(workload.request)
        drafted = await generate(stub, request)
        ratios.append(plain.decode_ms / drafted.decode_ms)
        is_same &= drafted.token_ids == plain.token_ids
    accepted, proposed = ((now - then) / num_pairs for now, then in zip(await draft_counts(stub), before, strict=True))
    print(
        f"{name:36} {statistics.median(ratios):5.2f}x ({min(ratios):.2f} to {max(ratios):.2f})  "
        f"{len(plain.token_ids)} tokens in {plain.decode_ms:.0f} ms plainly, {accepted:.0f} of {proposed:.0f} drafted "
        f"accepted, {'the same answer' if is_same else 'ANOTHER ANSWER'}",
        flush=True,
    )
    return is_same


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="One that takes only text.")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--only", default="", help="The workloads with this in their name.")
    arguments = parser.parse_args()
    chosen = {name: workload for name, workload in workloads().items() if arguments.only in name}
    verdicts = []
    for uses_ngrams in sorted({workload.uses_ngrams for workload in chosen.values()}):
        async with running(arguments.model, uses_ngrams) as stub:
            for name, workload in chosen.items():
                if workload.uses_ngrams == uses_ngrams:
                    verdicts.append(await measure(stub, name, workload, arguments.pairs))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(0 if uvloop.run(main()) else 1)
