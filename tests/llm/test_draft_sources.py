"""The sources of drafts, beside a model that is only a list of tokens."""

import json
import random
from dataclasses import dataclass

import numpy as np
import pytest
from llguidance import LLTokenizer
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, trainers

from triptych_common.settings.speculation import NgramConfig
from triptych_llm.reasoning.formats import ReasoningFormat
from triptych_llm.reasoning.parser import Markers, Phase, ReasoningParser
from triptych_llm.speculation.gram_index import GramIndex
from triptych_llm.speculation.ngrams import NgramSource, PromptGrams
from triptych_llm.speculation.prediction import Prediction, PredictionSource, PredictionTally
from triptych_llm.speculation.sources import CombinedDrafter, Draft, DraftCounts
from triptych_llm.speculation.spelling import Spelling
from triptych_llm.structured_output.constraint import Constraint, JsonOptions
from triptych_llm.structured_output.drafts import GrammarSource, drafting_budget
from triptych_llm.structured_output.grammar import Grammar
from triptych_llm.structured_output.logits_processor import GrammarLogitsProcessor, Vocabulary
from triptych_llm.structured_output.masks import Budget, MaskThreads, Position
from triptych_llm.structured_output.matcher import Matcher
from triptych_llm.structured_output.rules import make_rule
from triptych_llm.tokenizer import Tokenizer

WORDS = """the of and a keeper light storm harbour night ship rocks lamp tower wind morning boat letter island waves
window stairs climbed watched wrote heard burned turned old cold bright distant slowly never always"""
OTHER_WORDS = "une pomme rouge tombe sur le sol quand il pleut fort dans ce grand jardin vert"
PROMPT = [7, 8, 9]
RECORD = {
    "customer_full_legal_name": 'Ada "{Keeper}"',
    "years_at_current_address": 12,
    "preferred_delivery_address": {"street_name_and_number": "old harbour", "is_on_an_island": True},
    "recently_ordered_items": [{"catalogue_item_name": "lamp", "number_of_pieces": count} for count in (1, 20)],
}


def prose(seed, count, words=WORDS):
    return "".join(" " + word for word in random.Random(seed).choices(words.split(), k=count))


def table(rows):
    return "".join(f"    row {row}: the keeper climbed the tower and watched the light\n" for row in rows)


@pytest.fixture(scope="module")
def spelling():
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<|end|>", "<image>"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    texts = [prose(0, 500), prose(0, 200, OTHER_WORDS), table(range(3)), json.dumps(RECORD, indent=2), "\r\n   "]
    backend.train_from_iterator(texts, trainer)
    backend.add_tokens(["<think>", "</think>"])
    tokenizer = Tokenizer(backend, markers=["<think>", "</think>"])
    return Spelling(LLTokenizer(*tokenizer.serialized(), [0]), tokenizer, ())


@dataclass
class Run:
    steps: int = 0
    wasted: int = 0  # Drafted tokens that were wrong.
    wrongly_certain: int = 0


def speculate(source, answer, prompt=PROMPT, most=1000, accept=lambda token_id: None):
    """Writes the answer as the engine would, if it computed every draft."""
    run = Run()
    token_ids = list(prompt)
    draft = Draft([])
    while left := answer[len(token_ids) - len(prompt) :]:
        assert draft.num_certain <= len(draft.token_ids) <= most
        right = next((i for i, (a, b) in enumerate(zip(draft.token_ids, left, strict=False)) if a != b), None)
        if right is not None:
            run.wasted += len(draft.token_ids) - right
            run.wrongly_certain += right < draft.num_certain
        for token_id in left[: (len(draft.token_ids) if right is None else right) + 1]:
            token_ids.append(token_id)
            accept(token_id)
        run.steps += 1
        draft = source.guess(token_ids, most)
    return run


def predict(spelling, text, answer, reasoning=None, **options):
    """The run, and the share of the prediction's tokens that count as accepted."""
    answer = spelling.tokenizer.encode(answer) if isinstance(answer, str) else answer
    prediction = Prediction(text, spelling, reasoning)
    tally = PredictionTally(prediction)
    assert tally.add(answer) == tally.num_accepted <= len(answer)
    run = speculate(PredictionSource(prediction, len(PROMPT)), answer, **options)
    return run, tally.num_accepted / max(1, prediction.num_tokens)


@pytest.mark.parametrize("size", [1, 3])
def test_an_index_finds_the_places_on_either_side(size):
    symbols = random.Random(size).choices([0, 1, 70_000], k=60)
    index = GramIndex(np.array(symbols, np.uint32), size)
    for gram in [[5] * size, *(symbols[start : start + size] for start in range(20))]:
        ends = [end for end in range(size, 61) if symbols[end - size : end] == gram]
        for position in range(0, 61, 5):
            after = [end for end in ends if end > position]
            before = [end for end in ends if end <= position]
            assert index.around([9, *gram], position) == after[:1] + before[-1:]


def test_a_right_prediction_takes_one_draft(spelling):
    text = prose(1, 200) + " 東京 🙂\n" + table(range(5))
    assert predict(spelling, text, text) == (Run(steps=2), 1)
    count = len(spelling.tokenizer.encode(text))
    assert predict(spelling, text, text, most=7)[0] == Run(steps=1 + -(-(count - 1) // 8))
    assert predict(spelling, text.lstrip(), text)[0] == Run(steps=2)


A, B, C, NEW = prose(1, 60), prose(2, 400), prose(3, 60), prose(4, 20, OTHER_WORDS)


@pytest.mark.parametrize(
    ("text", "answer", "most_steps", "least_accepted"),
    [
        pytest.param(A + " pomme" + C, A + " jardin" + C, 4, 0.98, id="a word replaced"),
        pytest.param(A + C, A + NEW + C, 25, 1, id="inserted"),
        pytest.param(A + NEW + C, A + C, 6, 0.85, id="dropped"),
        pytest.param(A + B + C, A + C, 8, 0.22, id="much dropped"),
        pytest.param(A + B + C, C + B + A, 16, 0.99, id="moved"),
        pytest.param(A, NEW + A, 25, 1, id="after a preamble"),
        pytest.param(table(range(40)), table([*range(11), *range(30, 40)]), 6, 0.5, id="like rows dropped"),
        pytest.param(table(range(40)), table([*range(11), 777, *range(12, 40)]), 10, 0.99, id="a like row changed"),
        pytest.param(table(range(40)), table([*range(11), 777, *range(11, 40)]), 10, 0.99, id="a like row added"),
        pytest.param(table([1] * 40), table([1] * 20 + [2] + [1] * 19), 6, 0.99, id="equal rows"),
        pytest.param(table(range(40)).replace("\n", "\r\n"), table(range(40)), 3, 0.9, id="CRLF predicted"),
        pytest.param(table(range(40)), table(range(40)).replace("\n", "\r\n"), 3, 0.9, id="CRLF answered"),
    ],
)
def test_a_prediction_finds_its_place_again(spelling, text, answer, most_steps, least_accepted):
    run, accepted = predict(spelling, text, answer)
    assert run.steps <= most_steps
    assert least_accepted <= accepted <= min(1, 0.05 + len(answer) / len(text))


def test_a_prediction_goes_on_where_the_model_cuts_a_word_otherwise(spelling):
    encode = spelling.tokenizer.encode
    run, accepted = predict(spelling, A + " harbour" + C, encode(A) + encode(" har") + encode("bour") + encode(C))
    assert run.steps <= 2 + len(encode(" har") + encode("bour")) and 0.98 < accepted < 1


@pytest.mark.parametrize("text", ["", " ", prose(5, 300, OTHER_WORDS)], ids=["empty", "blank", "unrelated"])
def test_a_wrong_prediction_drafts_next_to_nothing(spelling, text):
    run, accepted = predict(spelling, text, B)
    assert (run.steps, accepted) == (400, 0) and run.wasted < 10


def test_an_answer_that_repeats_the_prediction_uses_each_token_once(spelling):
    assert predict(spelling, A + NEW, A * 3)[1] == 60 / 80


def test_thinking_neither_moves_nor_counts_for_a_prediction(spelling):
    parser = ReasoningParser(
        Markers.of(ReasoningFormat("<think>", "</think>", ()), spelling.tokenizer), Phase.UNDECIDED
    )
    thinking = f"<think>{C}</think>\n\n"
    run, accepted = predict(spelling, A + C, thinking + A, parser)
    assert (run, accepted) == (Run(steps=len(spelling.tokenizer.encode(thinking)) + 2), 0.5)


def test_a_prediction_never_drafts_a_placeholder(spelling):
    source = PredictionSource(Prediction(" the old<image> tower", spelling), 0)
    assert source.guess(spelling.tokens(b" the"), 9).token_ids == spelling.tokens(b" old")


def ngrams(prompt, output_start=None, **config):
    return NgramSource(
        PromptGrams(prompt, NgramConfig(**config)), output_start or len(prompt), lambda token: token != 0
    )


def test_ngrams_copy_what_followed_the_longest_match():
    prompt = [2, 3, 10, 11, 1, 2, 3, 20, 21, 0, 22, 5]
    config = {"prompt_lookup_min": 2, "prompt_lookup_max": 3, "num_speculative_tokens": 4}
    assert ngrams(prompt, **config).guess([*prompt, 3], 9).token_ids == []
    assert ngrams(prompt, **config).guess([*prompt, 2, 3], 9).token_ids == [10, 11, 1, 2]
    assert ngrams(prompt, **config).guess([*prompt, 2, 3], 1).token_ids == [10]
    assert ngrams(prompt, **config).guess([*prompt, 1, 2, 3], 9).token_ids == [20, 21]  # Up to the placeholder.
    assert ngrams(prompt, **config).guess([*prompt, 7, 8, 7, 8], 9).token_ids == [7, 8, 7, 8]
    after_cross_attention = ngrams(prompt, 16 + len(prompt), **config)
    assert after_cross_attention.guess([0] * 16 + [*prompt, 2, 3], 9).token_ids == [10, 11, 1, 2]


def test_ngrams_follow_an_edit_through_like_rows(spelling):
    prompt = spelling.tokenizer.encode(table(range(30)))
    answer = spelling.tokenizer.encode(table([*range(15), 777, *range(16, 30)]))
    assert speculate(ngrams(prompt, num_speculative_tokens=1000), answer, prompt).steps <= 14


class CountedList(list):
    reads = 0

    def __getitem__(self, key):
        result = super().__getitem__(key)
        self.reads += len(result) if isinstance(key, slice) else 1
        return result


def test_a_guess_reads_only_the_end_of_a_long_sequence(spelling):
    token_ids = CountedList(spelling.tokenizer.encode(B) * 250)
    sources = ngrams(list(token_ids)), PredictionSource(Prediction(B, spelling), len(token_ids))
    for token_id in spelling.tokenizer.encode(A + NEW):
        token_ids.append(token_id)
        for source in sources:
            source.guess(token_ids, 8)
    assert token_ids.reads < 80 * 100


def schema_of(value):
    if isinstance(value, dict):
        properties = {key: schema_of(each) for key, each in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0])}
    return {"type": {str: "string", int: "integer", bool: "boolean"}[type(value)]}


def constrained(spelling, kind, form, answer, budget=None, **options):
    """The run of an answer, each of whose masks must be the same as with no drafts."""
    grammar = Grammar("start: " + make_rule(Constraint(kind, (form,), "", JsonOptions(**options))).body, "", ())
    vocabulary = Vocabulary(spelling.index, spelling.tokenizer.size, MaskThreads(1))
    position = Position([Matcher.of(grammar, spelling.index)], Budget())
    processor = GrammarLogitsProcessor(position, [grammar], vocabulary)
    plain = processor.copy()

    def accept(token_id):
        vocabulary.threads.fill([processor.position, plain.position])
        assert processor.position.mask == plain.position.mask
        for each in (processor, plain):
            each.accept(token_id, 0.0)

    source = GrammarSource(processor, spelling, budget or drafting_budget())
    token_ids = spelling.tokenizer.encode(answer)
    return speculate(source, token_ids, most=40, accept=accept), len(token_ids)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({}, {}),
        ({"indent": 2}, {}),
        ({"indent": "\t"}, {}),
        ({"separators": (",", ":")}, {}),
        ({"separators": (",", ":")}, {"disable_any_whitespace": True}),
    ],
)
def test_a_grammar_drafts_keys_in_the_answers_own_layout(spelling, layout, options):
    answer = json.dumps(RECORD, **layout)
    run, count = constrained(spelling, "json_schema", json.dumps(schema_of(RECORD)), answer, **options)
    assert run.steps < 0.4 * count, (run, count)
    assert run.wasted <= 12 and run.wrongly_certain <= 1


def test_a_grammar_drafts_a_patterns_fixed_text_and_nothing_else(spelling):
    run, _ = constrained(spelling, "regex", rf"{A} \d{C}[a-z ]*", f"{A} 7{C}{NEW}")
    assert run.steps <= 6 + 20 and run.wasted == 0


def test_spending_the_drafts_budget_ends_only_the_drafts(spelling):
    run, count = constrained(spelling, "regex", A, A, Budget(max_credit_s=0, earned_s=-1))
    assert run.steps >= count - 41


@dataclass
class Fixed:
    draft: Draft

    def guess(self, token_ids, most):
        return self.draft


@pytest.mark.parametrize(
    ("first", "second", "expected", "proposer"),
    [
        (Draft([]), Draft([4]), Draft([4]), "second"),
        (Draft([1, 2], 1), Draft([1, 3, 4]), Draft([1, 3, 4], 1), "second"),
        (Draft([1, 2], 1), Draft([5, 2, 4]), Draft([1, 2], 1), "first"),
        (Draft([1, 2]), Draft([1, 3, 4]), Draft([1, 2]), "first"),
        (Draft([1, 2]), Draft([1]), Draft([1, 2]), "first"),
    ],
)
def test_a_later_source_may_only_extend_an_earlier_one(first, second, expected, proposer):
    drafter = CombinedDrafter({"first": Fixed(first), "second": Fixed(second)})
    assert (drafter.propose([], 8), drafter.num_certain) == expected
    drafter.verified(1, 0)
    assert drafter.counts == {"first": DraftCounts(), "second": DraftCounts(), proposer: DraftCounts(1, 1, 0)}
