"""The real scheduler, engine and worker, on a stand-in for the model whose answer can be computed by hand."""

import copy
import zlib
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
import torch

from support.backends import TWIN
from support.guessers import Guesser
from triptych_common.errors import RequestError
from triptych_llm.engine.core import EngineCore
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.sequence_state import SequenceState
from triptych_llm.engine.stop_checker import StopChecker
from triptych_llm.layers.cache_size import CacheSize, TableShape
from triptych_llm.request import SamplingParams, Stopping
from triptych_llm.scheduler.encoder_inputs import EmbeddingRange, EncoderInput, EncoderRequest
from triptych_llm.scheduler.holders import FREED
from triptych_llm.scheduler.scheduler import Scheduler, SchedulerConfig
from triptych_llm.worker.layout import Layout
from triptych_llm.worker.protocol import NO_STATE
from triptych_llm.worker.sampler import SamplerConfig
from triptych_llm.worker.worker import Worker

BLOCK = 4
VOCAB = 50
PLACEHOLDER = 0
MARKER = 1
PACKING = 3
_ONE_HOT = torch.eye(VOCAB)


def next_token(inputs, adapter=0):
    return 2 + zlib.crc32(f"{inputs}{adapter or ''}".encode()) % (VOCAB - 2)


def embedding_value(image, number):
    return 1000 * (image + 1) + number


class Prefix:
    """Inputs up to some token. A runner has one object for each, and the empty one stands for an adapter."""

    def __init__(self, before, last):
        self.before = before
        self.last = last
        self._longer = {}

    def __add__(self, value):
        if value not in self._longer:
            self._longer[value] = Prefix(self, value)
        return self._longer[value]

    def next_token(self):
        values = []
        prefix = self
        while prefix.before:
            values.append(prefix.last)
            prefix = prefix.before
        return next_token(values[::-1], prefix.last)


class PagedChecksum:
    """A model runner whose keys and states are the prefixes that led to them. It answers with the last one's checksum.

    It reads all that a real model would. A wrong, stale, freed or wrongly shared block or state fails the step or
    changes the answer, as does a missing embedding or another adapter.
    """

    def __init__(self, size):
        self.blocks = defaultdict(dict)
        self.states = {}
        self.num_copies = 0
        self.core_sharing = []
        self.share_cores = self.core_sharing.append
        self.decoder = SimpleNamespace(cache_spec=SimpleNamespace(cross_layers=()), vocab_size=VOCAB, kernels=TWIN)
        self.block_layout = SimpleNamespace(tables=size.tables)
        self.logits = lambda hidden, adapters: hidden.clone()
        self.clear_blocks = lambda blocks, state_slots: None
        self.block_size = BLOCK
        self.total_states = size.total_states
        self._roots = {}

    def execute(self, inputs):
        return self.last_logits(inputs, self.hidden_states(inputs))

    def copy_blocks(self, copies):
        self.blocks |= {target: self.blocks[source].copy() for source, target in copies}
        self.num_copies += len(copies)

    def hidden_states(self, inputs):
        """For each chunk, the prefixes that end with its tokens."""
        hidden = [self._store(each) for each in inputs]
        for each, prefixes in zip(inputs, hidden, strict=True):
            self._attend(each, prefixes[-1])
        return hidden

    def last_logits(self, inputs, hidden):
        pairs = zip(inputs, hidden, strict=True)
        wanted = [prefix for each, prefixes in pairs for prefix in prefixes[len(prefixes) - each.chunk.num_logits :]]
        return _ONE_HOT[[prefix.next_token() for prefix in wanted]]

    def scoring_rows(self, inputs, hidden):
        for each, prefixes in zip(inputs, hidden, strict=True):
            if rows := [token.token_index - 1 - each.chunk.start for token in each.chunk.to_score]:
                assert rows[0] >= 0
                yield each.chunk, _ONE_HOT[[prefixes[row].next_token() for row in rows]]

    def _store(self, each):
        chunk = each.chunk
        prefix = self._roots.setdefault(chunk.adapter, Prefix(None, chunk.adapter))
        if chunk.start:
            block, place = self._slot(each, 0, chunk.start - 1)
            prefix = block[place]
        if self.total_states and chunk.state_slots.write != NO_STATE:
            assert self.states[chunk.state_slots.read] is prefix if chunk.start else chunk.state_slots.read == NO_STATE
        media = {i: v for indices, values in each.media for i, v in zip(indices, values.tolist(), strict=True)}
        token_ids = (
            [*chunk.token_ids[:-1], int(each.pending.drawn[each.pending.row])] if each.pending else chunk.token_ids
        )
        prefixes = []
        for index, token_id in enumerate(token_ids, chunk.start):
            prefix += media.get(index, token_id)
            prefixes.append(prefix)
            for table in range(len(self.block_layout.tables)):
                block, place = self._slot(each, table, index)
                block[place] = prefix
        if self.total_states:
            self.states[chunk.state_slots.write] = prefix
        return prefixes

    def _attend(self, each, last):
        for table, (window, _) in enumerate(self.block_layout.tables):
            prefix = last
            for index in reversed(range(max(0, each.chunk.start + 1 - window) if window else 0, each.chunk.end)):
                block, place = self._slot(each, table, index)
                assert block[place] is prefix
                prefix = prefix.before
            assert prefix.before or prefix.last == each.chunk.adapter

    def _slot(self, each, table, index):
        cross_len = each.layout.cross_len
        slot, share = divmod(index, PACKING) if index < cross_len else (index - cross_len + cross_len // PACKING, 0)
        number, offset = divmod(slot, BLOCK * self.block_layout.tables[table].packing)
        block = (each.chunk.block_table, *each.chunk.other_tables)[table][number]
        assert block != FREED
        return self.blocks[block], (table, offset, share)


class NoText:
    def has_text(self, token, shown=()):
        return False

    def decode(self, tokens, shown=()):
        return ""


class Client:
    """A request. Each of its parts is a list of tokens, or (image, embeddings). `cross` are images outside its text.

    A marker stands before every fifth embedding, or as a third number says.
    """

    def __init__(self, parts, max_tokens, salt="", cross=(), adapter=0, stop_token=None, processors=()):
        self.images = [image for image, _ in cross]
        inputs = []
        media = []
        for image, count in cross:
            media.append(EncoderInput(b"%d" % image, range(len(inputs), len(inputs) + count)))
            inputs += [embedding_value(image, number) for number in range(count)]
        layout = Layout.for_cross_attention(len(inputs), BLOCK, PACKING, ())
        inputs += [0] * (layout.cross_len - len(inputs))
        token_ids = []
        for part in parts:
            if isinstance(part, list):
                token_ids += part
                inputs += part
                continue
            image, count, run = (*part, 5)[:3]
            token_indices = []
            for number in range(count):
                markers = [MARKER] * (number % run == 0)
                token_ids += [*markers, PLACEHOLDER]
                inputs += [*markers, embedding_value(image, number)]
                token_indices.append(len(inputs) - 1)
            media.append(EncoderInput(b"%d" % image, token_indices))
            self.images.append(image)
        self.solo = []  # Its answer, were it alone and computed in one piece.
        for _ in range(max_tokens):
            self.solo.append(next_token(inputs + self.solo, adapter))
        self._endless = self.solo
        if stop_token in self.solo:
            self.solo = self.solo[: self.solo.index(stop_token) + 1]
        self.sequence = SequenceState(
            token_ids,
            media,
            layout,
            SamplerConfig(SamplingParams(temperature=0), top_prompt_logprobs=1, logits_processors=processors),
            Detokenizer(NoText(), token_ids),
            StopChecker(Stopping(), frozenset({stop_token} - {None}), max_tokens),
            salt,
            adapter,
        )
        self.family = [self]
        self._start()

    def fork(self):
        self.sequence.add_fork(self.sequence.sampler)
        other = copy.copy(self)
        other.sequence = self.sequence.forks[-1]
        other._start()
        self.family.append(other)

    def draft_with(self, kind=Guesser, **options):
        """The drafter knows of no stop token."""
        self.drafter = kind(self._endless, self.sequence.num_prompt_tokens, **options)
        self.sequence.draft_with(self.drafter)
        return self

    def _start(self):
        self.drafter = None
        self.got = []
        self.asked = []
        self.owed = []
        self.ended = False
        self.error = None

    def receive(self, output):
        assert not self.ended
        if isinstance(output, EncoderRequest):
            self.owed += output.ranges
            self.asked += output.ranges
        elif isinstance(output, RequestError):
            self.error = output
            self.ended = True
        else:
            self.got.append(output.token_id)
            self.ended = output.finish_reason is not None


class CheckedScheduler(Scheduler):
    num_asked_ahead = 0

    def schedule(self):
        scheduled = super().schedule()
        assert len(scheduled.chunks) <= self.config.max_seqs
        overrun = max((each.longest_whole_run - 1 for each in self.running if each.whole_runs), default=0)
        assert sum(len(chunk.token_ids) for chunk in scheduled.chunks) <= self.config.max_batched_tokens + overrun
        tokens = {each.id: each.token_ids[: each.num_prompt_tokens] for each in self.running}
        for chunk in scheduled.chunks if self.config.cache.two_way_media else ():
            for cut in (chunk.start, chunk.without_draft().end):
                assert not cut or tokens[chunk.sequence_id][cut - 1 : cut + 1] != [PLACEHOLDER] * 2
        assert len({chunk.adapter for chunk in scheduled.chunks} - {0}) <= self.config.max_adapters
        decoding = {each.id for each in self.running if each.is_decoding and not each.rank}
        assert decoding <= {chunk.sequence_id for chunk in scheduled.chunks}
        self.last_step = {chunk.sequence_id: len(chunk.token_ids) for chunk in scheduled.chunks}
        return scheduled

    def take_encoder_requests(self):
        requests = super().take_encoder_requests()
        unstarted = {each.id for each in self.waiting if not each.num_preemptions}
        if any(request.sequence_id in unstarted for request in requests):
            self.num_asked_ahead += 1
            assert sum(each.encoder_inputs.num_held for each in self.waiting) <= self.config.max_lookahead
        return requests


class Harness:
    """Plays the callers and the encoder, and checks the blocks after every step."""

    def __init__(
        self, blocks, max_seqs=4, max_tokens=16, prefix_caching=True, tables=((),), states=0, two_way=False, **config
    ):
        """Each of `tables` is a window or None, and a packing."""
        size = CacheSize(BLOCK, blocks, max_tokens, tuple(TableShape(*each) for each in tables), states, two_way)
        self.scheduler = CheckedScheduler(SchedulerConfig(size, max_seqs, prefix_caching, **config))
        self.pool = self.scheduler.cache.pool
        self.runner = PagedChecksum(size)
        self.engine = EngineCore(self.scheduler, Worker(self.runner))
        self.clients = {}

    def add(self, *arguments, forks=0, **options):
        client = Client(*arguments, **options)
        for _ in range(forks):
            client.fork()
        self.clients |= {each.sequence: each for each in client.family}
        self.engine.add(client.sequence)
        return client

    def deliver(self, client, which=0, most=10**6):
        item, start, end = client.owed.pop(which)
        stop = min(end, start + most)
        values = torch.tensor([embedding_value(client.images[item], number) for number in range(start, stop)])
        self.engine.add_embeddings(client.sequence, item, start, values)
        client.owed += [EmbeddingRange(item, stop, end)] * (stop < end)

    def step(self):
        had_work = self.engine.step(self._route)
        self.check_blocks()
        self.check_embeddings()
        return had_work

    def check_blocks(self):
        cache = self.scheduler.cache
        running = self.scheduler.running
        blocks = [block for each in running for table in each.block_tables for block in table if block != FREED]
        _check_pool(self.pool, blocks, self.runner.blocks)
        assert all(cache.blocks_held([each]) <= cache.blocks_for(each) for each in running)
        if self.runner.total_states:
            slots = [slot for each in running for slot in set(each.state_slots) if slot != NO_STATE]
            _check_pool(cache._states.pool, slots, self.runner.states)
        assert not any(each.block_tables or each.state_slots for each in self.scheduler.waiting)

    def check_embeddings(self):
        """What each sequence says that it holds is what the worker has and the encoder owes. None came twice."""
        for sequence in self.engine.sequences.values():
            media = self.engine.worker._sequences[sequence.id].media
            present = [index for token_indices, _ in media for index in token_indices]
            owed = sum(end - start for _, start, end in self.clients[sequence].owed)
            inputs = sequence.encoder_inputs
            assert (inputs.num_awaited, inputs.num_held) == (owed, owed + len(present))
            assert len(set(present)) == len(present)

    def run_until_idle(self, delivering=True):
        for _ in range(10_000):
            worked = self.step()
            owed = [client for client in self.clients.values() if client.owed and delivering]
            for client in owed:
                self.deliver(client)
            if not worked and not owed:
                return
        pytest.fail("the engine never went idle")

    def _route(self, outputs):
        for sequence, output in outputs:
            self.clients[sequence].receive(output)


def _check_pool(pool, held, contents):
    """It also wipes the blank blocks, so that nobody gets by with reading one."""
    counts = Counter(held)
    assert pool.ref_counts == [counts[block] for block in range(pool.total)]
    assert len(counts) + pool.num_free == pool.total
    for block in contents.keys() & pool._blank:
        del contents[block]
