"""What GLM-OCR has beyond the checks that every family gets."""

import json

import pytest
import torch

from support import oracle
from support.backends import TWIN, assert_close
from support.calls import request
from support.decoders import expected_logits, load_decoder, logits_of, with_tensors
from support.pictures import noise
from support.stack import record_logits, refusal, running_llm
from triptych_kernels import CannotLoad


def with_layer(folder, copy, layer):
    extra = {f"model.language_model.layers.{layer}.{name}.weight": torch.ones(4) for name in ("eh_proj", "enorm")}
    return with_tensors(folder, copy, lambda tensors: tensors.update(extra))


def test_only_the_layer_that_guesses_further_tokens_is_passed_over(tiny, tmp_path):
    folder = tiny("glm-ocr")
    logits = logits_of(load_decoder(with_layer(folder, tmp_path / "release", 2), TWIN))
    assert torch.equal(logits, logits_of(load_decoder(folder, TWIN)))
    with pytest.raises(CannotLoad, match=r"does not use: model\.language_model\.layers\.3"):
        load_decoder(with_layer(folder, tmp_path / "deeper", 3), TWIN)


def test_a_rotation_of_half_of_each_head(tiny, tmp_path):
    folder = with_tensors(tiny("glm-ocr"), tmp_path / "model", lambda _: None)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
    (folder / "config.json").write_text(json.dumps(config))
    assert_close(logits_of(load_decoder(folder, TWIN)), expected_logits(folder), torch.float32, slack=5)


@pytest.mark.slow
async def test_bounds_on_area_mean_what_they_do_to_transformers(tiny, monkeypatch):
    folder, parts = tiny("glm-ocr"), [noise(0, 400, 300), noise(1, 20, 30)]
    size = {"shortest_edge": 4000, "longest_edge": 60_000}
    inputs = oracle.inputs(folder, parts, size=size)
    async with running_llm(folder) as llm:
        logits = record_logits(monkeypatch)
        reply = await llm.generate(request(*parts, mm_processor_kwargs=json.dumps({"size": size})))
        too_large = json.dumps({"min_pixels": 10**7})
        assert "ceiling" in (await refusal(llm.generate(request(*parts, mm_processor_kwargs=too_large)))).message
    assert reply.finished.usage.prompt_tokens == inputs["input_ids"].numel()
    torch.testing.assert_close(torch.stack(logits), oracle.logits(folder, inputs, reply.tokens), atol=1e-3, rtol=0)
