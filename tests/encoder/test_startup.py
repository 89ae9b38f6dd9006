"""What the encoder checks, measures and reports when it starts."""

import os
import shutil
import subprocess
import sys

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.families import every
from support.stack import running_encoder
from triptych.v1 import encoder_pb2 as pb
from triptych.v1 import encoder_pb2_grpc
from triptych_common import cpus
from triptych_common.cpus import CpuUse
from triptych_common.errors import StartupError
from triptych_common.models.families import media_processor
from triptych_common.models.hub import open_checkpoint
from triptych_common.settings import EncoderSettings
from triptych_encoder import server
from triptych_encoder.profiling import measure_seconds_per_token
from triptych_encoder.towers import Abandoned


def prepared_tower(folder):
    checkpoint = open_checkpoint(str(folder))
    return server.prepare_tower(EncoderSettings(device="cpu"), checkpoint, media_processor(checkpoint))[0]


async def info_of(folder):
    async with running_encoder(folder) as address, grpc.aio.insecure_channel(address) as channel:
        return await encoder_pb2_grpc.EncoderServiceStub(channel).Info(pb.EncoderServiceInfoRequest())


class ScriptedTower:
    """A tower with a clock of its own, which only its work advances."""

    TOKENS = 50

    def __init__(self, input_s, blocks_s, first_run_s=0.0):
        self.now_s = 0.0
        self.num_blocks = len(blocks_s)
        self._input_s = input_s
        self._blocks_s = blocks_s
        self._compile_s = first_run_s

    def typical_tile(self):
        return None, self.TOKENS

    def run(self, tiles, wanted):
        self.now_s += self._input_s + self._compile_s
        self._compile_s = 0.0
        for block_s in self._blocks_s:
            if not wanted():
                raise Abandoned
            self.now_s += block_s

    def measured_tile_s(self, on_cpu=True):
        return measure_seconds_per_token(self, on_cpu, lambda: self.now_s) * self.TOKENS


@pytest.mark.parametrize(
    ("input_s", "block_s", "num_blocks", "spent_s"),
    [
        pytest.param(0.01, 0.02, 4, 0.09, id="a small tower runs whole"),
        pytest.param(0.01, 0.02, 1, 0.03, id="one block"),
        pytest.param(0.05, 0.1, 32, 0.45, id="a large one stops at the budget"),
        pytest.param(0.6, 0.7, 40, 1.3, id="the first block always runs"),
    ],
)
def test_a_cpu_extrapolates_from_the_blocks_that_fit_its_budget(input_s, block_s, num_blocks, spent_s):
    tower = ScriptedTower(input_s, [block_s] * num_blocks)
    assert tower.measured_tile_s() == pytest.approx(input_s + block_s * num_blocks)
    assert tower.now_s == pytest.approx(spent_s)


def test_blocks_that_other_load_slowed_do_not_count():
    assert ScriptedTower(0.0, [0.2, 0.05, 0.3, *[0.05] * 17]).measured_tile_s() == pytest.approx(1.0)


def test_a_clock_that_steps_back_gives_no_negative_time():
    assert ScriptedTower(-0.01, [0.05, -0.2, *[0.05] * 18]).measured_tile_s() == pytest.approx(1.0)


def test_a_gpu_times_a_whole_warm_run():
    tower = ScriptedTower(0.1, [0.0, 0.0, 0.9], first_run_s=20.0)
    assert tower.measured_tile_s(on_cpu=False) == pytest.approx(1.0)


@pytest.mark.parametrize("family", every("media", chats=None))
def test_a_tower_states_its_blocks_and_its_typical_tiles_tokens(tiny, family):
    tower = prepared_tower(tiny(family))
    tile, num_tokens = tower.typical_tile()
    asked = []
    (embeddings,) = tower.run([tile], lambda: asked.append(None) or True)
    assert len(asked) == tower.num_blocks
    assert len(embeddings) == num_tokens


async def test_info_gives_the_measured_speed_and_the_cores(tiny_vlm, monkeypatch):
    measured = []

    def measure(*arguments):
        measured.append(measure_seconds_per_token(*arguments))
        return measured[-1]

    monkeypatch.setattr(server, "measure_seconds_per_token", measure)
    info = await info_of(tiny_vlm)
    assert measured == [info.seconds_per_token] and info.seconds_per_token > 0
    own = CpuUse.of_this_process(info.cpu.threads)
    assert info.cpu.machine_id == own.machine_id
    assert set(info.cpu.core_ids) == own.core_ids
    assert 1 <= info.cpu.threads <= torch.get_num_threads()
    assert not info.gpu_uuid


@pytest.mark.parametrize(("family", "imports"), [("smolvlm", 0), ("qwen2-audio", 1), ("whisper", 1)])
def test_only_a_model_that_takes_audio_imports_librosa_as_it_loads(tiny, monkeypatch, family, imports):
    calls = []
    monkeypatch.setattr(server, "import_librosa", lambda: calls.append(None))
    prepared_tower(tiny(family))
    assert len(calls) == imports


@pytest.mark.slow
def test_librosa_is_imported_late_and_compiles_nothing_until_it_is_called(tmp_path):
    script = """
import os, pathlib, sys
import numba, numpy as np
import triptych_encoder.server, triptych_encoder.towers.whisper
from triptych_common.audio.importing import import_librosa

assert "librosa" not in sys.modules
decorators = numba.vectorize, numba.guvectorize
import_librosa()
assert decorators == (numba.vectorize, numba.guvectorize)
assert not list(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*.nb?"))
assert sys.modules["librosa"].util.abs2(np.array([3 + 4j])) == 25
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True)


def test_a_tower_tensor_that_nobody_reads_is_refused(tiny_vlm, tmp_path):
    folder = shutil.copytree(tiny_vlm, tmp_path / "model")
    name = "model.vision_model.encoder.layers.0.layer_scale"
    file = open_checkpoint(str(folder)).weight_files()[0]
    save_file(load_file(tiny_vlm / file.name) | {name: torch.ones(4)}, file)
    with pytest.raises(StartupError, match=f"does not use: {name}$"):
        prepared_tower(folder)


def test_time_spent_waiting_for_a_core_is_not_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(cpus.time, "perf_counter", lambda: 10.0)
    assert cpus.uncontended_clock(2, tmp_path) == 10
    for thread, stats in enumerate(["900 3000000000 7\n", "800 1000000000 5\n", ""]):
        (folder := tmp_path / f"proc/self/task/{thread}").mkdir(parents=True)
        (folder / "schedstat").write_text(stats)
    assert cpus.uncontended_clock(2, tmp_path) == 8
