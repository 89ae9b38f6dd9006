"""An encoder that has only its own files: what it downloads, and how its callers know its checkpoint."""

import hashlib
import itertools
import json
import shutil
import threading

import grpc
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from support.calls import request
from support.mock_hub import hub_in_use
from support.pictures import noise
from support.stack import refusal, running_encoder, running_llm
from triptych.v1 import common_pb2, encoder_pb2_grpc
from triptych.v1 import encoder_pb2 as pb
from triptych_common.errors import ModelMismatch, StartupError
from triptych_common.models import hub_samples
from triptych_common.models.checkpoint import Checkpoint
from triptych_common.models.hub import checkpoint_of
from triptych_common.settings import ModelSettings

MODEL = "maker/model"
INDEX = "model.safetensors.index.json"
TOWER_FILES = ["model-00001-of-00003.safetensors", "model-00002-of-00003.safetensors"]
DECODER_FILE = "model-00003-of-00003.safetensors"


@pytest.fixture
def whole(tiny):
    return tiny("qwen2-vl")


@pytest.fixture
def hub(whole, tmp_path, monkeypatch):
    with hub_in_use(whole, tmp_path, monkeypatch) as server:
        yield server


def tower_only(whole, copy, changed=None):
    """A copy without the decoder's file, and with other values in the tensor `changed`."""
    shutil.copytree(whole, copy, ignore=shutil.ignore_patterns(DECODER_FILE))
    if changed:
        file = json.loads((whole / INDEX).read_text())["weight_map"][changed]
        tensors = load_file(whole / file)
        save_file(tensors | {changed: tensors[changed] + 1}, copy / file)
    return copy


def download():
    return checkpoint_of(ModelSettings(model=MODEL), tower_only=True)


async def info_of(address):
    async with grpc.aio.insecure_channel(address) as channel:
        return await encoder_pb2_grpc.EncoderServiceStub(channel).Info(pb.EncoderServiceInfoRequest())


async def first_reply(address, **fields):
    data = noise(0)
    digest = hashlib.sha256(data).digest()
    opening = pb.OpenMedia(modality=common_pb2.MODALITY_IMAGE, sha256=digest, size_bytes=len(data), **fields)
    async with grpc.aio.insecure_channel(address) as channel:
        return await encoder_pb2_grpc.EncoderServiceStub(channel).Encode(iter([pb.EncodeRequest(open=opening)])).read()


def test_the_fingerprint_is_the_released_one(tmp_path):
    """Services of different versions compare it."""
    (tmp_path / "config.json").write_text('{"b": 1, "a": [2]}')
    (tmp_path / INDEX).write_text('{"weight_map": {"z": "1", "empty": "1", "a": "2", "m": "2"}}')
    save_file({"z": torch.arange(1001.0), "empty": torch.zeros(0)}, tmp_path / "1", {"format": "pt"})
    save_file({"m": torch.arange(7, dtype=torch.int16), "a": torch.ones(1, dtype=torch.uint8)}, tmp_path / "2")
    assert Checkpoint("", tmp_path).fingerprint == "6bf99bd589db4fe080419782f7f81919"


async def test_an_encoder_downloads_its_own_files_and_serves_a_caller_of_the_whole_fingerprint(hub, whole):
    expected = Checkpoint("", whole).fingerprint
    async with running_encoder(MODEL) as address:
        assert (await info_of(address)).model.fingerprint == expected
        assert (await first_reply(address, model_fingerprint=expected)).HasField("data_needed")
        assert type(await refusal(first_reply(address, model_fingerprint="other"))) is ModelMismatch
    assert sorted(path.name for path in download().folder.glob("*.safetensors")) == TOWER_FILES
    assert hub.sent_bytes[DECODER_FILE] < 512 * len(load_file(whole / DECODER_FILE))


def test_samples_are_fetched_once_and_a_file_can_still_take_their_place(hub, whole, monkeypatch, caplog):
    download()
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert download().fingerprint == Checkpoint("", whole).fingerprint
    assert not caplog.text
    assert len(checkpoint_of(ModelSettings(model=MODEL)).weight_files()) == 3


def test_a_files_tensors_are_sampled_several_at_once(hub, whole, monkeypatch):
    """A quantized decoder has thousands, and each costs a round trip."""
    read_range = hub_samples._read_range
    samples_begun = itertools.count()
    meeting = threading.Barrier(2, timeout=20)

    def read_in_company(url, token, start, count):
        if count == 256 and next(samples_begun) < 2:
            meeting.wait()
        return read_range(url, token, start, count)

    monkeypatch.setattr(hub_samples, "_read_range", read_in_company)
    assert download().fingerprint == Checkpoint("", whole).fingerprint
    assert next(samples_begun) > 2


@pytest.mark.parametrize("cause", ["does not serve parts of files", "403"])
def test_samples_that_cannot_be_had_stop_nothing_and_are_tried_again(hub, whole, caplog, cause):
    hub.serves_ranges = False
    hub.refusals = {DECODER_FILE: (403, "", "")} if cause == "403" else {}
    assert sorted(path.name for path in download().folder.glob("model-*")) == TOWER_FILES
    assert cause in caplog.text
    hub.serves_ranges = True
    hub.refusals = {}
    assert download().fingerprint == Checkpoint("", whole).fingerprint


async def test_a_folder_without_the_decoders_file_is_known_by_its_tower(whole, tmp_path, caplog):
    folder = tower_only(whole, tmp_path / "model")
    (folder / DECODER_FILE).write_text("version https://git-lfs.github.com/spec/v1\n")
    async with running_encoder(folder) as address, running_llm(whole, encoder=(address,)) as llm:
        assert "callers too old" in caplog.text
        assert (await llm.generate(request(noise(0)))).finished.media[0].tokens
        assert not (await info_of(address)).model.fingerprint
        error = await refusal(first_reply(address, model_fingerprint=Checkpoint("", whole).fingerprint))
        assert type(error) is ModelMismatch and "cannot check model_fingerprint" in error.message
        assert type(await refusal(first_reply(address, tower_fingerprint="other"))) is ModelMismatch


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["visual.blocks.1.attn.proj.weight", "visual.merger.mlp.2.bias"])
async def test_an_encoder_of_other_tower_weights_is_refused(whole, tmp_path, changed):
    folder = tower_only(whole, tmp_path / "model", changed)
    async with running_encoder(folder) as address, running_llm(whole, encoder=(address,)) as llm:
        error = await refusal(llm.generate(request(noise(0))))
    assert type(error) is ModelMismatch and "another checkpoint" in error.message


async def test_a_missing_file_of_the_tower_is_named(whole, tmp_path):
    folder = tower_only(whole, tmp_path / "model")
    (folder / TOWER_FILES[0]).unlink()
    with pytest.raises(StartupError, match=f"has no {TOWER_FILES[0]}"):
        async with running_encoder(folder):
            pass
