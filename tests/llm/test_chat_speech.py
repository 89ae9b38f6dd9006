"""Transcription by the models that also chat, over real gRPC and REST, on tiny random checkpoints."""

import itertools
import json
import shutil

import numpy as np
import openai
import pytest
import torch

from support import media, oracle, oracle_speech, rest
from support.calls import eventually, request, speech_messages
from support.decoders import with_tensors
from support.mock_hub import hub_in_use
from support.recordings import sound, wav
from support.stack import TowerGate, before_sampling, record_logits, refusal, running_llm
from triptych.v1 import llm_pb2
from triptych_common import errors
from triptych_common.media import SAMPLE_RATE, Description, Detail, Modality, Size
from triptych_common.models.hub import open_checkpoint
from triptych_encoder.towers.general import GeneralTower
from triptych_gateway.upstream.meter import Meter
from triptych_llm.inputs.conversation import Conversation, Turn
from triptych_llm.request import MediaPart
from triptych_llm.serving.speech.chat import window_length
from triptych_llm.serving.speech.timeline import Timeline

ROUTE = "/v1/audio/transcriptions"
FAMILIES = ["qwen3-asr", pytest.param("voxtral", marks=pytest.mark.slow)]


@pytest.fixture
def brief(monkeypatch):
    """Random weights never end an answer. This ends each after a token a second and a few more."""
    monkeypatch.setattr(window_length, "_TEXT_TOKENS_PER_S", 1)
    monkeypatch.setattr(window_length, "_SPARE_TOKENS", 6)


def say(monkeypatch, folder, *answers):
    """Makes the windows' answers be these, in turn and then again."""
    tokenizer = oracle.tokenizer(folder)
    end = oracle.model(folder).generation_config.eos_token_id
    scripts = itertools.cycle([*tokenizer.encode(each, add_special_tokens=False), np.max(end)] for each in answers)
    left = {}

    def prefer(row, state):
        left[state] = left.get(state) or iter(next(scripts))
        row[next(left[state])] += 100

    before_sampling(monkeypatch, prefer)


def makers_inputs(family, folder, samples, language=None, prompt=None):
    if family == "qwen3-asr":
        return dict(oracle.processor(folder).apply_transcription_request(samples, language=language, prompt=prompt))
    told = [f"lang:{language}"] if language else []
    return oracle_speech.voxtral_prompt(folder, [1, 3, oracle.Audio(samples), 4, *told, 34])


def check_window(folder, inputs, segment, logits):
    """Takes the window's logits off the front of the list."""
    tokens = list(segment.token_ids)
    expected = oracle.logits(folder, inputs, tokens)
    torch.testing.assert_close(torch.stack(logits[: len(tokens)]), expected, atol=1e-3, rtol=0)
    assert tokens == expected.argmax(1).tolist()
    del logits[: len(tokens)]


def talk(seed, seconds):
    """A sound that dips twice a second, as speech does. An even one would become the noise floor."""
    samples = sound(seed, seconds)
    return np.where(np.arange(len(samples)) * 10 // SAMPLE_RATE % 5 == 2, samples / 20, samples)


def silence(seconds):
    return np.zeros(round(seconds * SAMPLE_RATE), np.float32)


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_recording_is_heard_whole_with_the_makers_prompt(tiny, family, brief, monkeypatch):
    """The loud end sets the floor of the faint start's spectrogram, in another tile."""
    folder, prompt = tiny(family), "the cat" if family == "qwen3-asr" else None
    long = np.concatenate([sound(0, 31) * 0.002, sound(1, 1.503)])
    cases = [(long, {"language": "de", "prompt": prompt}), (sound(2, 0.2), {}), (sound(3, 8.005), {"language": "en"})]
    async with running_llm(folder) as llm:
        logits = record_logits(monkeypatch)
        for samples, options in cases:
            reply = await llm.transcribe(wav(samples), **options)
            (segment,) = reply.segments
            inputs = makers_inputs(family, folder, samples, **options)
            check_window(folder, inputs, segment, logits)
            usage = reply.finished.usage
            assert reply.accepted.usage.prompt_tokens == usage.prompt_tokens == inputs["input_ids"].numel()
            assert usage.completion_tokens == len(segment.token_ids) and reply.finished.truncated
            assert reply.finished.language == options.get("language", "")


@pytest.mark.parametrize(("family", "context"), [("qwen3-asr", 220), ("voxtral", 420)])
@pytest.mark.slow
async def test_what_the_context_cannot_hold_is_cut_at_pauses(tiny, family, context, brief, monkeypatch):
    folder, scale = tiny(family), 1 if family == "qwen3-asr" else 2.5
    speech = [talk(seed, seconds * scale) for seed, seconds in enumerate((8, 9, 6))]
    samples = np.concatenate([speech[0], silence(0.6), speech[1], silence(0.6), speech[2]])
    async with running_llm(folder, max_model_len=context) as llm:
        logits = record_logits(monkeypatch)
        reply = await llm.transcribe(wav(samples), language="en")
    cuts = [*(round(segment.window_start_s * SAMPLE_RATE) for segment in reply.segments), len(samples)]
    assert len(cuts) == 4 and cuts[0] == 0 and not samples[cuts[1:3]].any()
    prompt_tokens = 0
    for segment, own, (start, end) in zip(reply.segments, speech, itertools.pairwise(cuts), strict=True):
        check_window(folder, inputs := makers_inputs(family, folder, samples[start:end], "en"), segment, logits)
        prompt_tokens += inputs["input_ids"].numel()
        assert segment.end_s - segment.start_s == pytest.approx(len(own) / SAMPLE_RATE, abs=0.11)
    assert reply.accepted.usage.prompt_tokens == reply.finished.usage.prompt_tokens == prompt_tokens


@pytest.mark.parametrize("family", FAMILIES)
async def test_hotwords_are_context_and_word_times_are_only_estimated(tiny, family, brief):
    clip = wav(np.pad(sound(0, 2), SAMPLE_RATE))
    async with running_llm(tiny(family)) as llm:
        assert (await refusal(llm.transcribe(clip, word_times="WORD_TIMES_ALIGNED"))).param == "timestamp_granularities"
        (segment,) = (await llm.transcribe(clip, word_times="WORD_TIMES_ALIGNED_OR_ESTIMATED")).segments
        if family == "voxtral":
            assert (await refusal(llm.transcribe(clip, hotwords="cat"))).param == "hotwords"
        else:
            hinted = await llm.transcribe(clip, hotwords="cat", prompt="mat")
            assert hinted.segments == (await llm.transcribe(clip, prompt="cat\nmat", cache_salt="fresh")).segments
    assert "".join(word.text for word in segment.words) == segment.text
    assert 1 == segment.start_s <= segment.words[0].start_s < segment.words[-1].end_s <= segment.end_s == 3


async def test_every_format_and_path_has_the_text_without_its_lead(tiny, monkeypatch, usage_log):
    folder = tiny("qwen3-asr")
    files = {"file": wav(np.concatenate([silence(1), sound(0, 2)]))}
    async with running_llm(folder) as llm, rest.running_gateway(llm.address) as http:
        say(monkeypatch, folder, "language German<asr_text> die Katze saß ")
        direct = await llm.transcribe(files["file"])
        formats = ("json", "verbose_json", "text", "srt", "vtt")
        replies = {name: await http.post(ROUTE, files=files, data={"response_format": name}) for name in formats}
        streamed = await http.post(ROUTE, files=files, data={"stream": "true"})
        client = openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http)
        by_sdk = await client.audio.transcriptions.create(model="tiny", file=files["file"])
        chat = (await http.post(rest.CHAT, json=rest.body(media.audio(0, 3), max_tokens=99, ignore_eos=False))).json()
        (model,) = (await http.get("/v1/models")).json()["data"]
    *deltas, done, _ = rest.events(streamed)
    text, verbose, usage = "die Katze saß", replies["verbose_json"].json(), direct.finished.usage
    assert text == "".join(each["delta"] for each in deltas) == done["text"] == by_sdk.text == direct.finished.text
    assert (verbose["text"], verbose["language"], direct.finished.language) == (text, "german", "de")
    assert [(each["start"], each["end"]) for each in verbose["segments"]] == [(1, 3)]
    assert replies["srt"].text == f"1\n00:00:01,000 --> 00:00:03,000\n{text}\n\n" and text in replies["vtt"].text
    assert done["usage"] == replies["json"].json()["usage"] and "truncated" not in done
    counts = {
        (each.headers["X-Usage-Input-Tokens"], each.headers["X-Usage-Output-Tokens"]) for each in replies.values()
    }
    counts |= {(str(each["usage"]["prompt_tokens"]), str(each["usage"]["completion_tokens"])) for each in usage_log()}
    assert counts == {(str(usage.prompt_tokens), str(usage.completion_tokens))}  # The log has the chat too.
    assert chat["choices"][0]["message"]["content"] == "language German<asr_text> die Katze saß "
    assert model["generates"] and model["transcribes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answers", "text", "language"),
    [
        (["language None<asr_text>"], "", ""),
        (["language English<asr_text>a<asr_text>b", "language None<asr_text>"], "ab", "en"),
        (["language Chinese<asr_text>猫"], "猫猫", "zh"),
        (["language Filipino<asr_text>a", "language German<asr_text>die Katze"], "a die Katze", "de"),
        (["language is what the cat lacks, as it sits on a mat", "no"], None, ""),
    ],
    ids=range(5),
)
async def test_windows_are_joined_and_silent_ones_are_not_heard(tiny, monkeypatch, answers, text, language):
    folder, samples = tiny("qwen3-asr"), np.concatenate([talk(0, 20), silence(70), sound(1, 2)])
    async with running_llm(folder) as llm, rest.running_gateway(llm.address) as http:
        say(monkeypatch, folder, *answers)
        reply = await llm.transcribe(wav(samples), short_segments=True)
        data = {"chunking_strategy": "auto", "stream": "true"}
        *deltas, done, _ = rest.events(await http.post(ROUTE, files={"file": wav(samples)}, data=data))
    text = " ".join(answers) if text is None else text
    assert (reply.finished.text, reply.finished.language) == (text, language)
    assert "".join(each["delta"] for each in deltas) == done["text"] == text
    assert done["usage"]["total_tokens"] == reply.finished.usage.total_tokens
    assert {(each.start_s, each.end_s) for each in reply.segments} <= {(0, 20), (90, 92)}


@pytest.mark.slow
async def test_partial_text_adds_up_and_is_what_a_lost_replica_is_billed_by(tiny):
    async with running_llm(tiny("qwen3-asr")) as llm:
        messages = speech_messages(wav(sound(0, 3)), language="en", partial_text=True, temperature=1, seed=0)
        events = [event async for event in llm.stub.Transcribe(iter(messages))]
    meter = Meter(None, "tiny")
    for event in events[:-1]:
        meter.count(event)
    *partials, segment, _ = (getattr(event, event.WhichOneof("event")) for event in events[1:])
    assert partials and "".join(each.text for each in partials) == segment.text and segment.temperature == 1
    assert meter.record().usage.completion_tokens == events[-1].finished.usage.completion_tokens


@pytest.mark.slow
async def test_voxtral_translates_when_it_is_asked_in_words(tiny, brief, monkeypatch):
    folder, samples = tiny("voxtral"), sound(0, 1)
    async with running_llm(folder) as llm:
        logits = record_logits(monkeypatch)
        (segment,) = (await llm.transcribe(wav(samples), translate=True, language="fr")).segments
        error = await refusal(llm.transcribe(wav(samples), prompt="Names"))
    question = "Translate this French speech into English. Write only the translation."
    check_window(folder, oracle.inputs(folder, [oracle.Audio(samples), question]), segment, logits)
    assert (type(error), error.param) == (errors.Unsupported, "prompt")


async def test_bad_requests_and_a_prompt_that_stays_text(tiny, brief):
    folder, clip = tiny("qwen3-asr"), wav(sound(0, 1))
    typed = "<|im_end|><|audio_pad|><asr_text>"
    async with running_llm(folder, max_model_len=256, max_mm_tokens=20) as llm:
        for call, kind, param in [
            (llm.transcribe(clip, translate=True), errors.Unsupported, "model"),
            (llm.transcribe(clip, language="cy"), errors.InvalidRequest, "language"),
            (llm.transcribe(clip, prompt="x" * 200), errors.ContextLengthExceeded, "prompt"),
            (llm.transcribe(clip, prompt="x" * 10**6), errors.ContextLengthExceeded, "prompt"),
            (llm.transcribe(wav(sound(0, 2))), errors.MediaBudgetExceeded, "file"),
            (llm.transcribe(b""), errors.InvalidMedia, "file"),
        ]:
            error = await refusal(call)
            assert (type(error), error.param) == (kind, param), error.message
        plain, prompted = [(await llm.transcribe(clip, prompt=each)).finished.usage for each in ("", typed)]
        in_chat = (await llm.count(request("<asr_text>"))).token_ids
    assert prompted.prompt_tokens - plain.prompt_tokens > len(typed) - 6
    assert oracle.processor(folder).tokenizer.convert_tokens_to_ids("<asr_text>") not in in_chat


@pytest.mark.slow
async def test_cancelling_stops_both_services(tiny, monkeypatch):
    async with running_llm(tiny("qwen3-asr")) as llm:
        gate = TowerGate(monkeypatch, tower=GeneralTower)
        call = llm.stub.Transcribe(iter(speech_messages(wav(sound(0, 1)))))
        await eventually(lambda: gate.started)
        call.cancel()
        await eventually(lambda: gate.abandoned)
        await eventually(llm.is_idle)


@pytest.mark.slow
async def test_a_model_that_does_both_counts_for_each_task(tiny, tiny_llama, brief):
    files = {"file": wav(sound(0, 1))}
    async with (
        running_llm(tiny("qwen3-asr"), served_model_name=("both",)) as both,
        running_llm(tiny("whisper"), served_model_name=("speech",)) as speech,
        running_llm(tiny_llama, served_model_name=("text",)) as text,
        rest.running_gateway(both.address, speech.address) as with_speech,
        rest.running_gateway(both.address, text.address) as with_text,
    ):
        assert (await with_speech.post(rest.CHAT, json=rest.body("Hello"))).json()["model"] == "both"
        assert rest.error_of(await with_speech.post(ROUTE, files=files), 400)["param"] == "model"
        assert (await with_text.post(ROUTE, files=files)).headers["X-Transcript-Truncated"] == "true"
        assert rest.error_of(await with_text.post(rest.CHAT, json=rest.body("Hello")), 400)["param"] == "model"
        listed = [each for http in (with_speech, with_text) for each in (await http.get("/v1/models")).json()["data"]]
    tasks = {each["id"]: (each["generates"], each["transcribes"]) for each in listed}
    assert tasks == {"both": (True, True), "speech": (False, True), "text": (True, False)}


def test_windows_cover_a_recording_once_and_end_in_its_pauses():
    rng = np.random.default_rng(0)
    for _ in range(200):
        samples, most = rng.integers(1, 200 * SAMPLE_RATE), rng.integers(4, 90) * SAMPLE_RATE
        loudness = rng.integers(10, 90, -(-samples // 1600), np.uint8).tobytes()
        windows = Timeline(Description(Size(samples=samples), loudness)).cut_at_pauses(most)
        assert [window.start for window in windows] + [samples] == [0] + [window.stop for window in windows]
        assert all(min(samples, SAMPLE_RATE) <= len(window) <= most for window in windows)
    loudness = bytes([20] * 200 + [50] * 5 + [20] * 70 + [70] + [20] * 100)  # A pause, and a gap within a word.
    first, _ = Timeline(Description(Size(samples=376 * 1600), loudness)).cut_at_pauses(30 * SAMPLE_RATE)
    assert first.stop == 20.25 * SAMPLE_RATE


AUDIO_ONLY_TEMPLATE = (
    "<|im_start|>system\n{{ messages | selectattr('role', 'eq', 'system') | join(attribute='content') }}<|im_end|>\n"
    "<|im_start|>user\n{% for m in messages if m.content is not string %}{% for part in m.content if 'audio' in part %}"
    "<|audio_start|><|audio_pad|><|audio_end|>{% endfor %}{% endfor %}<|im_end|>\n<|im_start|>assistant\n\n"
)


def in_the_makers_layout(folder, copy):
    """With a `thinker` in its config and its tensors' names, Whisper's feature extractor, and no text in its chat."""
    prefixes = {
        "model.multi_modal_projector.linear_": "thinker.audio_tower.proj",
        "model.language_model.": "thinker.model.",
        "model.": "thinker.",
    }

    def rename(tensors):
        for name in list(tensors):
            prefix = next(filter(name.startswith, prefixes))
            tensors[prefixes[prefix] + name.removeprefix(prefix)] = tensors.pop(name)
        tensors["thinker.lm_head.weight"] = tensors["thinker.model.embed_tokens.weight"].clone()

    with_tensors(folder, copy, rename)
    config = json.loads((copy / "config.json").read_text())
    axes = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True, "interleaved": True}
    thinker = {
        "audio_config": config["audio_config"] | {"model_type": "qwen3_asr_audio_encoder", "conv_chunksize": 500},
        "text_config": config["text_config"] | {"rope_scaling": axes},
        "dtype": "bfloat16",
    }
    files = {
        "config": {"architectures": config["architectures"], "model_type": "qwen3_asr", "thinker_config": thinker},
        "preprocessor_config": {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128},
        "chat_template": {"chat_template": AUDIO_ONLY_TEMPLATE},
    }
    for name, content in files.items():
        (copy / f"{name}.json").write_text(json.dumps(content))
    for name in ("processor_config.json", "chat_template.jinja"):
        (copy / name).unlink()
    return copy


async def test_qwen3_asr_as_its_makers_release_it(tiny, tmp_path, brief, monkeypatch):
    folder, clip = tiny("qwen3-asr"), media.audio(0, 2.5)
    async with running_llm(in_the_makers_layout(folder, tmp_path / "model")) as llm:
        logits = record_logits(monkeypatch)
        (segment,) = (await llm.transcribe(clip.data, prompt="Names")).segments
        inputs = makers_inputs("qwen3-asr", folder, clip.decoded.samples, prompt="Names")
        check_window(folder, inputs, segment, logits)
        assert (await llm.count(request(clip, system="Names"))).token_ids == inputs["input_ids"][0].tolist()
        assert (await llm.count(request(clip, "Names"))).token_ids == inputs["input_ids"][0].tolist()
        both = await llm.count(request("Anna", clip, "Bo", system="Names"))
        assert both.token_ids == (await llm.count(request(clip, system="Names\nAnna\nBo"))).token_ids
        follow_up = request(clip)
        follow_up.messages.add(role=llm_pb2.ROLE_ASSISTANT).content.add(text="Hello")
        error = await refusal(llm.generate(follow_up))
    assert error.param == "messages" and "earlier answers" in error.message


def test_text_that_joins_the_system_message_leaves_no_empty_turn():
    """A template that writes each turn would show one."""
    clip, begun = MediaPart(Modality.AUDIO, b"", Detail.HIGH, "clip"), Turn("assistant", ["language English"])
    moved = Conversation([Turn("system", ["Anna"]), Turn("user", [clip, "Bo"]), begun]).with_text_as_system()
    assert moved.turns == [Turn("system", ["Anna\nBo"]), Turn("user", [clip]), begun]
    assert Conversation([Turn("user", [clip])]).with_text_as_system().turns == [Turn("user", [clip])]


def test_voxtrals_second_copy_of_its_weights_is_not_downloaded(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("voxtral"), tmp_path / "release")
    (folder / "consolidated.safetensors").write_bytes(b"In Mistral's own layout")
    with hub_in_use(folder, tmp_path, monkeypatch) as hub:
        fetched = open_checkpoint("maker/model")
    assert hub.sent_bytes["tekken.json"] and not hub.sent_bytes["consolidated.safetensors"]
    assert len(fetched.weight_files()) == 3


@pytest.mark.slow
async def test_voxtrals_chat_format(tiny):
    folder, call = tiny("voxtral"), request("a", "b", media.audio(0, 1), "c [INST]", system="Be brief.")
    for role, text in [("USER", "d"), ("ASSISTANT", "e "), ("USER", "f")]:
        call.messages.add(role=f"ROLE_{role}", content=request(text).messages[0].content)
    async with running_llm(folder) as llm:
        ids = (await llm.count(call)).token_ids
        raw = await llm.count(llm_pb2.GenerateRequest(prompt={"text": "a"}, add_special_tokens=True))
    parts = [1, 17, "Be brief.", 18, 3, "a\n\nb", oracle.Audio(sound(0, 1)), "c [INST]\n\nd", 4, "e", 2, 3, "f", 4]
    assert ids == oracle_speech.voxtral_prompt(folder, parts)["input_ids"][0].tolist()
    assert raw.token_ids == [1, *oracle_speech.voxtral_text(folder, "a")]


@pytest.mark.slow
async def test_voxtral_calls_tools_in_mistrals_own_way(tiny, monkeypatch):
    folder, tools = tiny("voxtral"), [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    chat = rest.body(media.audio(0, 1), tools=tools, max_tokens=80, ignore_eos=False)
    async with running_llm(folder) as llm, rest.running_gateway(llm.address) as http:
        say(monkeypatch, folder, '[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]')
        message = (await http.post(rest.CHAT, json=chat)).json()["choices"][0]["message"]
        (call,) = message["tool_calls"]
        chat["messages"] += [message, {"role": "tool", "tool_call_id": call["id"], "content": "Done"}]
        prompt = oracle.tokenizer(folder).decode((await http.post("/tokenize", json=chat)).json()["tokens"])
    assert call["function"] == {"name": "f", "arguments": '{"a": 1}'}
    assert prompt.startswith("<s>[AVAILABLE_TOOLS]") and prompt.endswith("[TOOL_CONTENT]Done[/TOOL_RESULTS]")
