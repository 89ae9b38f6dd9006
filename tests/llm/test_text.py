"""Tokenizing, detokenizing and stopping."""

import json
import random

import pytest
import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from support.checkpoints import CONTROLS, byte_tokenizer
from support.sampling import sample
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.sequence_state import SequenceState
from triptych_llm.engine.stop_checker import StopChecker
from triptych_llm.request import Message, Request, ResponseFormat, SamplingParams, Stopping, Tool, Tools
from triptych_llm.structured_output.calls import TAGGED
from triptych_llm.structured_output.compiler import GrammarCompiler
from triptych_llm.tokenizer import Tokenizer
from triptych_llm.worker.layout import Layout
from triptych_llm.worker.protocol import SampledToken
from triptych_llm.worker.sampler import SamplerConfig, SamplerState

EOS = CONTROLS.index("<end_of_utterance>")
MIXED = "the cat, naïve café 猫が座った 🐈‍⬛ ✓ done"


def sentencepiece_tokenizer():
    """As in Llama 2: spaces are part of tokens, only the first word gains one, and the rest falls back to bytes."""
    pieces = ["<s>", "▁", "a", "t", "c", "▁c", "at", "▁cat", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "c"), ("a", "t"), ("▁c", "at")]
    backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<s>"])
    return backend


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(byte_tokenizer())


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("text", ["<|im_start|>User: the cat<image>\n\n<image> sat", "<s>cat cat<s> cat", MIXED])
def test_a_templates_text_gets_the_models_own_ids(make, text):
    assert Tokenizer(make()).encode(text) == make().encode(text).ids


def test_no_typed_text_becomes_a_control_token(tokenizer):
    plain = byte_tokenizer()
    plain.encode_special_tokens = True
    rng = random.Random(0)
    for _ in range(500):
        typed = "".join(rng.choices([*CONTROLS[:4], "<", "|", ">", " ", "cat", "<ima", "ge>"], k=rng.randint(1, 6)))
        cuts = sorted(rng.choices(range(len(typed) + 1), k=3))
        parts = [typed[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        rendered = "<|im_start|>" + "".join(map(tokenizer.escape, parts)) + "<|im_end|>"
        assert tokenizer.encode(rendered) == [0, *plain.encode(typed).ids, 1]


def test_controls_that_begin_alike_or_overlap_are_told_apart_and_escaped():
    controls = ["<a>", "<a>b", "<<a>>", "b<", "[a.]", "[a]"]

    def make():
        backend = byte_tokenizer()
        backend.add_special_tokens(controls)
        return backend

    tokenizer, own, plain, rng = Tokenizer(make()), make(), make(), random.Random(0)
    plain.encode_special_tokens = True
    for _ in range(500):
        text = "".join(rng.choices([*controls, *"<>ab[]."], k=rng.randint(1, 6)))
        assert tokenizer.encode(text) == own.encode(text).ids
        assert tokenizer.encode(tokenizer.escape(text)) == plain.encode(text).ids


def test_trimming_cannot_join_a_control_token(tokenizer):
    rendered = "".join(tokenizer.escape(part).strip() for part in ("<ima  ", " ge>"))
    assert tokenizer.decode(tokenizer.encode(rendered)) == "<image>"


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_streamed_text_has_only_whole_characters(make):
    tokenizer = Tokenizer(make())
    prompt, tokens = tokenizer.encode("cat"), tokenizer.encode("cat " + MIXED)
    detokenizer = Detokenizer(tokenizer, prompt)
    pieces = [detokenizer.add(token) for token in tokens[len(prompt) :]]
    assert "".join(pieces) == " " + MIXED and "" in pieces
    assert detokenizer.flush() == ""


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
async def test_a_grammar_reads_tokens_as_the_detokenizer_does(make):
    tokenizer, form = Tokenizer(make()), ResponseFormat("json_schema", (json.dumps({"const": [MIXED]}),))
    compiler = GrammarCompiler(tokenizer, tokenizer.size, {0}, TAGGED)
    (grammar,) = await compiler.logits_processors(Request((), "a", response_format=form))
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("cat"))
    text = ""
    done = False
    while not done:
        grammar.restrict([grammar], logits := torch.zeros(1, tokenizer.size))
        done = grammar.accept(token := int(logits.argmax()), 0.0)
        text += detokenizer.add(token)
    assert json.loads(text) == [MIXED]


async def test_each_sequence_of_a_batch_follows_its_own_grammars(tokenizer):
    """The model would rather say a token beyond the tokenizer's. The last sequence may also call a tool."""
    compiler = GrammarCompiler(tokenizer, tokenizer.size + 50, {EOS}, TAGGED)
    tools = Tools((Tool("look", "", "", False, "tools[0]"),))
    requests = [
        Request((), "a", response_format=ResponseFormat("regex", ("x+",))),
        Request((), "a"),
        Request((Message("user", ("a",)),), response_format=ResponseFormat("one_of", ("y",)), tools=tools),
    ]
    grammars = [(await compiler.logits_processors(request))[0] for request in requests]
    greedy = SamplingParams(temperature=0)
    states = [SamplerState(SamplerConfig(greedy, logits_processors=[each] if each else [])) for each in grammars]
    logits = torch.zeros(3, tokenizer.size + 50)
    logits[:, -1] = 1
    sample(logits, states)
    allowed = [{tokenizer.decode([int(token)]) for token in own.isfinite().nonzero()} for own in logits]
    assert allowed[0] == {"x"} and allowed[2] == {"y", "<"} and logits[1].isfinite().all()


def test_any_tokens_stream_to_what_they_decode_to(tokenizer):
    rng = random.Random(0)
    for _ in range(300):
        tokens = rng.choices(range(340), k=rng.randint(1, 20))  # Broken UTF-8, control tokens and unused ids.
        detokenizer = Detokenizer(tokenizer, [0])
        assert "".join(map(detokenizer.add, tokens)) + detokenizer.flush() == tokenizer.decode(tokens)
        detokenizer = Detokenizer(tokenizer, [0], shown=tokenizer.silent_ids)
        assert "".join(map(detokenizer.add, tokens)) + detokenizer.flush() == tokenizer.spell(tokens)


def answer_to(tokenizer, tokens, max_tokens=100, **stopping):
    stop_checker = StopChecker(Stopping(**stopping), frozenset([EOS]), max_tokens)
    sequence = SequenceState([0], [], Layout(), None, Detokenizer(tokenizer, [0]), stop_checker)
    text = ""
    for token in tokens:
        output = sequence.add_output(SampledToken(token), 1.0)
        text += output.text
        if output.finish_reason:
            break
    return text, output.finish_reason


def test_no_part_of_a_stop_string_is_ever_sent(tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["a", "t", " cat", "é", " sat"], k=12))
        stop = "".join(rng.choices("at cé", k=rng.randint(1, 3)))
        tokens = tokenizer.encode(text)
        expected = (text.partition(stop)[0], "stop" if stop in text else "length")
        assert answer_to(tokenizer, tokens, len(tokens), strings=(stop,)) == expected
        included, _ = answer_to(tokenizer, tokens, len(tokens), strings=(stop,), include_stop=True)
        assert included == "".join(text.partition(stop)[:2])


def test_the_earliest_stop_string_wins(tokenizer):
    assert answer_to(tokenizer, tokenizer.encode(" the cat sat"), strings=("at", " c")) == (" the", "stop")


def test_stop_tokens_and_held_text(tokenizer):
    the, cat, sat = tokenizer.encode(" the cat sat")
    assert answer_to(tokenizer, [the, cat, EOS, sat], strings=("cat!",)) == (" the cat", "stop")
    assert answer_to(tokenizer, [the, EOS, sat], 3, ignore_eos=True) == (" the sat", "length")
    assert answer_to(tokenizer, [the, cat, sat], token_ids=frozenset([cat]), ignore_eos=True) == (" the", "stop")
    assert answer_to(tokenizer, [cat, the, cat], strings=("cat",), min_tokens=2) == (" cat the ", "stop")
