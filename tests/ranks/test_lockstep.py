"""What goes from rank 0 to the others, and how they record CUDA graphs together."""

import asyncio
import gc
import threading
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import torch

from support import oracle
from support.backends import make_kernels
from support.calls import request
from support.decoders import chunk, load_decoder, on_ranks
from support.ranks import machine, machines
from support.stack import running_llm
from triptych_llm.ranks.lockstep import on_all_ranks_or_none
from triptych_llm.ranks.progress import Progress
from triptych_llm.ranks.steps import Step, StepReader, StepWriter
from triptych_llm.worker.layout import CrossView, Layout
from triptych_llm.worker.model_runner import ChunkInput, MediaEmbeddings, ModelRunner
from triptych_llm.worker.protocol import SequenceChunk


def test_a_layout_and_each_embedding_travel_once_and_an_ended_layout_is_dropped():
    writer, reader, sent = StepWriter(), StepReader(), []

    def carried(*inputs):
        step = writer.write(inputs)
        pieces = [piece.embeddings for each in inputs for piece in each.own_media()]
        sent.append((len(step.new_layouts), sum(map(len, step.media_indices))))
        wire = msgpack.packb(step, default=lambda each: np.asarray(each).tolist())
        return reader.read(Step(*msgpack.unpackb(wire)), torch.cat(pieces) if pieces else None)

    layout = Layout(32, 2, [CrossView(3, range(5, 20))], np.arange(30).reshape(3, 10))
    rows = torch.randn(20, 4)
    media = [MediaEmbeddings(range(12), rows[:12]), MediaEmbeddings(range(12, 20), rows[12:])]
    text = ChunkInput(SequenceChunk(7, 5, [1, 2], [4], True, [], 2, other_tables=[[6]], state_slots=[3, 5]))
    got_text, first = carried(text, chunk(0, [0] * 15, [1, 2], False, layout, media))
    (second,) = carried(chunk(15, [0] * 20, [1, 2], False, layout, media))
    carried(chunk(35, [9], [1, 2], True, layout, media))

    assert sent == [(2, 15), (0, 5), (0, 0)]
    assert got_text.chunk == text.chunk and not list(got_text.own_media())
    assert (first.layout.cross_slots, first.layout.views) == (16, layout.views)
    assert np.array_equal(second.layout.prompt_positions, layout.prompt_positions)
    pieces = [*first.own_media(), *second.own_media()]
    assert [index for each in pieces for index in each.token_indices] == list(range(20))
    assert torch.equal(torch.cat([each.embeddings for each in pieces]), rows)

    del layout
    gc.collect()
    carried(text)
    assert len(reader.layouts) == 1


@pytest.mark.slow
def test_ranks_replay_the_same_shapes_and_a_failed_recording_is_eager_on_all(tiny_llama):
    """With no GPU, a recording is the work itself. Rank 1 fails to record the second shape."""
    tokens = torch.arange(30, 38).view(2, 4)
    expected = [oracle.logits(tiny_llama, {"input_ids": row[None]}) for row in tokens]
    interpreter = threading.Lock()  # Triton's runs one kernel at a time.

    def run(parallel):
        def waiting(collective):
            def call(tensor):
                interpreter.release()
                joined = collective(tensor)
                interpreter.acquire()
                return joined

            return call

        def record(work):
            shape = len(recorded)
            recorded.append(work)
            if (parallel.rank, shape) == (1, 1):
                raise RuntimeError("operation not permitted when stream is capturing")
            return lambda: replayed.append(shape) or work()

        recorded, replayed = [], []
        parallel = type(parallel)(parallel.rank, 2, waiting(parallel.all_reduce), waiting(parallel.all_gather))
        group = SimpleNamespace(least=lambda value: int(parallel.all_gather(torch.tensor([int(value)])).min()))
        with interpreter:
            decoder = load_decoder(tiny_llama, make_kernels("interpreted-float32"), parallel=parallel)
            runner = ModelRunner(decoder, 2, 16, True, on_all_ranks_or_none(record, group))
            done = [0, 0]
            for members in ((0,), (0, 1), (1,), (1, 0)):
                logits = runner.execute([chunk(done[i], [int(tokens[i, done[i]])], [i]) for i in members])
                wanted = torch.stack([expected[i][done[i]] for i in members])
                torch.testing.assert_close(logits, wanted, atol=1e-3, rtol=0)
                done = [count + (i in members) for i, count in enumerate(done)]
        return len(recorded), replayed

    assert on_ranks(2, run) == [(2, [0])] * 2


@pytest.mark.slow
async def test_pending_tokens_reach_the_other_rank(tiny_llama, tmp_path):
    questions = [request("7" * length, max_tokens=length) for length in (5, 12, 30)]
    with machines(tmp_path, tiny_llama, 2, "--served-model-name", "tiny", overlaps=True) as (first, _):
        async with running_llm(tiny_llama) as one, first.wait_until_serving().client() as two:
            expected, actual = [await asyncio.gather(*map(each.generate, questions)) for each in (one, two)]
    assert [each.tokens for each in actual] == [each.tokens for each in expected]


def test_a_thread_that_spins_while_its_card_passes_nothing_does_not_move(monkeypatch):
    events = []

    def record_event():
        events.append(SimpleNamespace(query=lambda: False))
        return events[-1]

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(record_event=record_event))
    monkeypatch.setattr(Progress, "_computes", lambda *_: True)
    progress = Progress(torch.device("cuda", 1))
    with progress.step():
        progress.take_pulse()
        assert progress.take_pulse() == (True, True)  # As in a compile.
        progress.note_collective()
        assert progress.take_pulse() == (True, False)
    assert progress.take_pulse() == (True, False)  # The step is only queued.
    events[0].query = lambda: True
    assert progress.take_pulse() == (True, True) and progress.take_pulse() == (True, False)
    events[1].query = lambda: True
    assert progress.take_pulse() == (False, True) and progress.take_pulse() == (False, False)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("graphs", ["--no-enforce-eager", "--enforce-eager"])
async def test_two_cards_answer_as_the_cpu_does(tiny_llama, tmp_path, graphs):
    flags = ("--device", "cuda", "--dtype", "float32", "--served-model-name", "tiny", graphs)
    questions = [request(text, max_tokens=40) for text in ("Why?", "And for how long?")]
    with machine(tmp_path, tiny_llama, *flags) as replica:
        async with running_llm(tiny_llama) as one, replica.wait_until_serving().client() as two:
            for question in questions:
                assert (await two.generate(question)).tokens == (await one.generate(question)).tokens
        replica.process.terminate()
        assert replica.process.wait(60) == 0 and "cannot be recorded" not in replica.log


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_frozen_card_ends_the_replica(tiny_llama, tmp_path):
    with machine(tmp_path, tiny_llama, "--device", "cuda", "--peer-timeout", 3) as replica:
        _, second = replica.wait_until_serving().processes()
        second.suspend()
        assert replica.process.wait(60) != 0 and "rank 1 has been silent" in replica.log
