"""Telling thinking from the answer, token by token, and binding a grammar only to the answer."""

import copy
import random

import pytest
import torch

from support.checkpoints import byte_tokenizer
from triptych_common.errors import StartupError
from triptych_llm.reasoning.formats import THINK_BRACKETS, THINK_TAGS, THOUGHT_CHANNEL, find_reasoning_format
from triptych_llm.reasoning.parser import Markers, Phase, ReasoningParser
from triptych_llm.request import Request, ResponseFormat
from triptych_llm.structured_output.calls import TAGGED
from triptych_llm.structured_output.compiler import GrammarCompiler
from triptych_llm.structured_output.thinking import ThinkingLogitsProcessor
from triptych_llm.tokenizer import Tokenizer

OPEN, CLOSE, EOS = 1000, 1001, 2


def split(pieces, phase=Phase.UNDECIDED, form=THINK_TAGS, has_tokens=True, **options):
    """Each piece is a token. Gives the thinking, the answer and the number of the thinking's tokens."""
    parser = ReasoningParser(Markers(form, *((OPEN, CLOSE) if has_tokens else (None, None))), phase, **options)
    ids = {form.opener: OPEN, form.closer: CLOSE}
    parts = [parser.add(ids.get(piece, 0), piece, number == len(pieces)) for number, piece in enumerate(pieces, 1)]
    return *("".join(texts) for texts in zip(*parts, strict=True)), parser.num_tokens


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize(
    ("phase", "output", "expected"),
    [
        (Phase.UNDECIDED, "<think>|\n|a|\n|\n|b|\n|</think>|\n\n|c|\n", ("a\n\nb", "c\n", 8)),
        (Phase.UNDECIDED, "\n|<think>|</think>|\n|\n|\n|c", ("", "\nc", 3)),
        (Phase.UNDECIDED, " |a|<think>|b|</think>", ("", " a<think>b</think>", 0)),
        (Phase.UNDECIDED, "\n|<thi", ("", "\n<thi", 0)),
        (Phase.UNDECIDED, "<think>|a|</thi", ("a</thi", "", 3)),
        (Phase.OPENED, "\n|a|<think>|</think>|b|</think>", ("a<think>", "b</think>", 4)),
        (Phase.OPENED, "<think>|\n|a|</think>", ("a", "", 4)),
        (Phase.THINKING, "\n|a|</think>| b", ("\na", " b", 3)),
        (Phase.GAP, "\n|a", ("", "a", 0)),
    ],
)
def test_an_output_is_split(phase, output, expected, has_tokens):
    assert split(output.split("|"), phase, has_tokens=has_tokens) == expected


def test_a_marker_that_has_a_token_is_text_when_it_is_spelled_out():
    pieces = ["<think>", "a", "</", "think>", "b", "</think>", "c"]
    assert split(pieces) == ("a</think>b", "c", 6)
    assert split(pieces, has_tokens=False) == ("a", "b</think>c", 4)


def test_plain_markers_are_found_however_the_output_is_cut():
    output = "\n<|channel>thought\na <chan\n\nb\n<channel|>c <channel|>"
    rng = random.Random(0)
    for _ in range(100):
        cuts = sorted(rng.sample(range(1, len(output)), k=rng.randrange(12)))
        pieces = [output[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert split(pieces, form=THOUGHT_CHANNEL, has_tokens=False)[:2] == ("a <chan\n\nb", "c <channel|>")


def test_a_control_token_out_of_place_is_left_out_and_a_parser_may_only_count():
    pieces = ["[THINK]", "a", "[/THINK]", "b", "[/THINK]"]
    assert split(pieces, form=THINK_BRACKETS, silent_ids={OPEN, CLOSE}) == ("a", "b", 3)
    assert split(pieces, form=THINK_BRACKETS, splits=False) == ("", "".join(pieces), 3)


def test_thinking_is_not_held_back_and_a_copy_goes_on_by_itself():
    parser = ReasoningParser(Markers(THINK_TAGS, None, None), Phase.OPENED)
    assert parser.add(0, "a < b\n</") == ("a < b", "")
    other = copy.copy(parser)
    assert (parser.add(0, "think>"), other.add(0, "b>")) == (("", ""), ("\n</b>", ""))


def test_the_format_follows_from_the_template_or_the_control_tokens():
    think = THINK_TAGS.markers
    assert find_reasoning_format("{{ m.split('</think>') }}", THINK_BRACKETS.markers, ()) is THINK_TAGS
    assert find_reasoning_format("", THOUGHT_CHANNEL.markers, ()) is THOUGHT_CHANNEL
    assert find_reasoning_format("", (), think) is None
    assert find_reasoning_format("", (), think, "deepseek_r1") is THINK_TAGS
    for jinja, vocabulary, name in [("[THINK]", think, "qwen3"), ("", (), "qwen3"), ("<think>", think, "granite")]:
        with pytest.raises(StartupError, match=f"--reasoning-parser {name} does not fit"):
            find_reasoning_format(jinja, (), vocabulary, name)


class Guided:
    """An output under a pattern, for a vocabulary in which `>a` and `>\\n` are tokens."""

    def __init__(self, has_tokens):
        backend = byte_tokenizer()
        backend.add_tokens([">a", ">\n", *(THINK_TAGS.markers if has_tokens else ())])
        self.tokenizer = Tokenizer(backend, markers=THINK_TAGS.markers)
        self.markers = Markers.of(THINK_TAGS, self.tokenizer)
        self.compiler = GrammarCompiler(self.tokenizer, self.tokenizer.size, {EOS}, TAGGED)

    async def takes(self, pattern, *outputs, phase=Phase.UNDECIDED):
        """Those of the outputs whose tokens are all allowed. `|` separates tokens, and `$` is the end."""
        request = Request((), "a", response_format=ResponseFormat("regex", (pattern,)), num_choices=len(outputs))
        tokens = await self.compiler.markup_tokens(self.markers)
        parser = ReasoningParser(self.markers, phase)
        grammars = await self.compiler.logits_processors(request)
        processors = [ThinkingLogitsProcessor(grammar, parser, tokens) for grammar in grammars]
        return [output for output, own in zip(outputs, processors, strict=True) if self._follows(own, output)]

    def _follows(self, processor, output):
        for token_id in (
            i for piece in output.split("|") for i in ([EOS] if piece == "$" else self.tokenizer.encode(piece))
        ):
            processor.restrict([processor], logits := torch.zeros(1, self.tokenizer.size))
            if logits[0, token_id] < 0:
                return False
            if processor.accept(token_id, 0.0):
                break
        return True


@pytest.mark.parametrize("has_tokens", [True, pytest.param(False, marks=pytest.mark.slow)])
async def test_a_grammar_binds_the_answer_alone(has_tokens):
    guided = Guided(has_tokens)
    good = ["<b>|$", "<think>|{ any\n|</think>|\n|\n|<b>|$", "\n|<think>|</think>|\n|\n|\n|c|$", "\n|c|$"]
    bad = [
        "x",
        "\n|\n",
        "<think>|a|$",
        "<think>|</think>|x",
        "<think>|</think>|$",
        "<think>|</think>|\n|c",
        "<b|<think>",
    ]
    assert await guided.takes("<b>|\nc", *good, *bad) == good
    assert await guided.takes("a?", "x|$", "x|</think>|x", phase=Phase.OPENED) == ["x|$"]


@pytest.mark.slow
async def test_no_token_runs_from_a_plain_closer_into_the_answer():
    outputs = ["</think|>\n|b", "</think|>a", "<b|>a|</think|>|b"]
    assert await Guided(has_tokens=False).takes("b", *outputs, phase=Phase.OPENED) == outputs[::2]
