import asyncio
import hashlib
import json
import signal
import subprocess
import threading

import pytest
import torch

from support.checkpoints import byte_tokenizer
from support.sampling import sample
from support.scripts import TOOL_TAGS
from triptych_common.errors import InvalidRequest
from triptych_llm.request import Message, Request, ResponseFormat, SamplingParams, Tool, Tools
from triptych_llm.structured_output import trial
from triptych_llm.structured_output.calls import TAGGED
from triptych_llm.structured_output.compiler import GrammarCompiler
from triptych_llm.structured_output.lane import Lane
from triptych_llm.structured_output.masks import Budget, MaskThreads, Position
from triptych_llm.tokenizer import Tokenizer
from triptych_llm.worker.sampler import SamplerConfig, SamplerState


async def test_a_tool_that_would_overflow_the_stack_is_refused_where_the_grammar_names_tokens():
    backend = byte_tokenizer()
    backend.add_tokens(TOOL_TAGS)
    tokenizer = Tokenizer(backend)
    chain = {"$ref": "#/0", "9000": {}} | {f"{i}": {"$ref": f"#/{i + 1}"} for i in range(9000)}
    tools = Tools((Tool("deep", "", json.dumps(chain), False, "tools[0]"),), "required")
    with pytest.raises(InvalidRequest, match="too complex"):
        await GrammarCompiler(tokenizer, tokenizer.size, {2}, TAGGED).logits_processors(
            Request((Message("user", ("a",)),), tools=tools)
        )


def request_for(kind, text, **fields):
    return Request((), "a", response_format=ResponseFormat(kind, (text,)), **fields)


@pytest.fixture(scope="module")
def compiler():
    tokenizer = Tokenizer(byte_tokenizer())
    return GrammarCompiler(tokenizer, tokenizer.size, {2}, TAGGED)


def step(processors):
    """Each one's lowest allowed token is taken. The result is whether that ended it, or its error."""
    greedy = SamplingParams(temperature=0)
    states = [SamplerState(SamplerConfig(greedy, logits_processors=[each])) for each in processors]
    sampled = sample(torch.zeros(len(states), processors[0].vocabulary.num_real_tokens), states)
    return [each if isinstance(each, InvalidRequest) else each.is_final for each in sampled]


class SlowMatcher:
    """Its mask takes CPU time until it is released."""

    def __init__(self):
        self.released = threading.Event()
        self.masks = 0

    def compute_bitmask(self):
        self.masks += 1
        while not self.released.is_set():
            hashlib.sha256(bytes(1 << 20))  # Without the GIL, as llguidance works.
        return b""


async def test_a_mask_that_does_not_end_fails_its_request_and_holds_up_no_other(compiler):
    schema = json.dumps({"properties": {"code": {"pattern": "^a+$"}}, "required": ["code"], "type": "object"})
    slow = await compiler.logits_processors(request_for("json_schema", schema, num_choices=3))
    (other,) = await compiler.logits_processors(request_for("json_schema", schema))
    matcher = SlowMatcher()
    for each in slow:
        each.token_ids = each.vocabulary.index.tokenize_str('{"code": "')
        each.position = Position([matcher], each.position.budget)
    slow[0].position.budget.credit_s = 0.01
    try:
        *failed, fine = step([*slow, other])
    finally:
        matcher.released.set()
    assert fine is False and matcher.masks == 1
    for error in failed:
        assert error.message.endswith("The likely cause is the pattern '^a+$' at #/properties/code.")


def test_a_thread_that_is_given_up_is_replaced():
    stuck, fine = SlowMatcher(), SlowMatcher()
    fine.released.set()
    positions = [Position([stuck], Budget(0.01)), Position([fine], Budget())]
    try:
        MaskThreads(num_cores=1).fill(positions)
        assert [(each.mask, each.budget.is_spent) for each in positions] == [(None, True), (b"", False)]
    finally:
        stuck.released.set()


def test_a_budget_forgives_a_slow_mask_but_not_a_slow_habit():
    budget = Budget()
    for _ in range(20):
        for cpu_s in (0.3, *[0.005] * 30):
            budget.charge(cpu_s)
    assert not budget.is_spent
    for _ in range(20):
        budget.charge(0.05)
    assert budget.is_spent


async def test_in_a_lane_small_jobs_pass_none_starves_and_abandoned_ones_never_run():
    lane, order = Lane(1, "test"), []

    async def job(name, characters):
        async with lane.turn(characters):
            order.append(name)

    async with lane.turn(0):
        sizes = {"large": 9000, "abandoned": 0, "small": 10, "newer": 500, "large too": 9000}
        jobs = [asyncio.create_task(job(*each)) for each in sizes.items()]
        await asyncio.sleep(0)
        jobs[1].cancel()
    await asyncio.wait(jobs)
    await job("later", 0)
    assert order == ["newer", "large", "small", "large too", "later"]


@pytest.mark.slow
async def test_slow_trials_hold_up_no_quick_one_and_end_when_abandoned(compiler, monkeypatch):
    started, real_popen = [], subprocess.Popen

    def popen(command, **options):
        started.append(real_popen(command, **options))
        if float(command[-1]) == trial._MAX_CPU_S:  # The slow lane's never ends by itself.
            started[-1].send_signal(signal.SIGSTOP)
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", popen)
    # A fast CPU overflows the trial's stack on a wide schema within the usual time, and then none would be slow.
    monkeypatch.setattr(trial, "_QUICK_CPU_S", 0.05)
    slow = [asyncio.create_task(compiler.logits_processors(request_for("json_schema", wide(n)))) for n in range(3)]
    while len(started) < 4:  # Each has tried the quick lane, and one is in the slow lane.
        await asyncio.sleep(0.01)
    await compiler.logits_processors(request_for("regex", "quick"))
    assert not any(task.done() for task in slow)
    for task in slow:
        task.cancel()
    await asyncio.wait(slow)
    assert -signal.SIGKILL in [process.wait() for process in started] and len(started) == 5


def wide(number):
    """A schema that is too much for the quick lane."""
    return json.dumps({"properties": {f"key{number}-{i}": {"type": "null"} for i in range(9000)}})


@pytest.mark.slow
async def test_a_pattern_that_compiles_at_once_but_is_slow_to_follow(compiler):
    (processor,) = await compiler.logits_processors(request_for("regex", "[xy](a{1000}){400}"))
    results = (step([processor])[0] for _ in range(100))
    error = next(result for result in results if result)
    assert "too complex" in error.message and error.message.endswith("the pattern '[xy](a{1000}){400}'.")


async def test_a_trial_is_remembered_whatever_its_outcome(compiler, monkeypatch):
    for _ in range(2):
        with pytest.raises(InvalidRequest, match="unclosed group"):
            await compiler.logits_processors(request_for("regex", "(a"))
        monkeypatch.setattr(subprocess, "Popen", None)


async def test_a_trial_is_remembered_only_for_its_cache_salt(compiler, monkeypatch):
    salts, real_run = [], trial._run
    for salt in ("one", "other", "one"):
        monkeypatch.setattr(trial, "_run", lambda *given, salt=salt: salts.append(salt) or real_run(*given))
        await compiler.logits_processors(request_for("grammar", 'root ::= "salted"', cache_salt=salt))
    assert salts == ["one", "other"]
