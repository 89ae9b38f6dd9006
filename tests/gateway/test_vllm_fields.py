"""Every field of vLLM's request types reaches the LLM service, is refused by name, or cannot change the answer.

Those that shape only the reply are in test_reply_fields.py.
"""

import json

import httpx
import pytest
from google.protobuf import json_format
from starlette.datastructures import Headers

from support.translations import chat, completion, refusal, response, said, tokenize
from triptych.v1 import llm_pb2 as pb
from triptych_common.errors import Unsupported
from triptych_gateway.openai.audio.form import parse_form

ALL = (chat, completion, response, tokenize)
CHOICES = (chat, completion, tokenize)
CONVERSATIONS = (chat, response, tokenize)
CHATS = (chat, tokenize)

URL = "data:;base64,QUJD"
FUNCTION = {"name": "f", "description": "d", "parameters": {}, "strict": True}
GRAMMAR = 'root ::= "a"'
TAG = {"structures": [{"begin": "<f>", "schema": {}, "end": "</f>"}], "triggers": ["<f"]}


def text(value):
    return json.dumps(value, separators=(",", ":"))


def copied(routes, group=None, **fields):
    """Rows for fields that have the same name and value in the GenerateRequest, or in its message `group`."""
    return [
        (routes, {name: value}, {group: {name: value}} if group else {name: value}) for name, value in fields.items()
    ]


def shaped(routes, fields, **form):
    return routes, fields, {"response_format": form}


def with_variables(routes, fields, **variables):
    return routes, fields, {"chat_template_kwargs": text(variables)}


OBEYED = [
    *copied(ALL, model="m", cache_salt="s", skip_special_tokens=False, truncate_prompt_tokens=-1),
    *copied(ALL, "sampling", temperature=0.5, top_p=0.5, top_k=3, min_p=0.1, seed=7, logit_bias={"5": 1.0}),
    *copied(ALL, "sampling", presence_penalty=1.0, frequency_penalty=1.0, repetition_penalty=1.5),
    *copied(ALL, "sampling", bad_words=["no"], allowed_token_ids=[5]),
    *copied(ALL, "stopping", max_tokens=3, min_tokens=2, stop=["s"], stop_token_ids=[5]),
    *copied(ALL, "stopping", ignore_eos=True, include_stop_str_in_output=True),
    *copied(CHOICES, n=2, add_special_tokens=False, prompt_logprobs=0, return_token_ids=True, return_prompt_text=True),
    *copied(CONVERSATIONS, add_generation_prompt=False, continue_final_message=True),
    (ALL, {"truncation_side": "right"}, {"truncation_side": "TRUNCATION_SIDE_RIGHT"}),
    (CHATS, {"logprobs": True, "top_logprobs": 2}, {"top_logprobs": 2}),
    (CHATS, {"echo": True, "logprobs": True}, {"top_logprobs": 0, "prompt_logprobs": 0}),
    ((completion,), {"logprobs": 2}, {"top_logprobs": 2}),
    (
        (completion,),
        {"echo": True, "logprobs": 1, "stop": "s"},
        {"top_logprobs": 1, "prompt_logprobs": 1, "return_prompt_text": True, "stopping": {"stop": ["s"]}},
    ),
    ((completion,), {"echo": True, "max_tokens": 0}, {"prompt_logprobs": 0, "stopping": {"max_tokens": 0}}),
    ((response,), {"top_logprobs": 2}, {"top_logprobs": 2}),
    ((response,), {"include": ["message.output_text.logprobs"]}, {"top_logprobs": 0}),
    (CHOICES, {"stream": True, "stream_options": {"continuous_usage_stats": True}}, {"continuous_usage": True}),
    (CONVERSATIONS, {"mm_processor_kwargs": {"max_pixels": 9}}, {"mm_processor_kwargs": '{"max_pixels":9}'}),
    (CONVERSATIONS, {"media_io_kwargs": {"video": {"fps": 1}}}, {"media_io_kwargs": '{"video":{"fps":1}}'}),
    with_variables(CONVERSATIONS, {"chat_template_kwargs": {"a": None}}, a=None),
    with_variables(CONVERSATIONS, {"documents": [{"text": "a"}]}, documents=[{"text": "a"}]),
    with_variables(CONVERSATIONS, {"reasoning_effort": "none"}, reasoning_effort="none", enable_thinking=False),
    with_variables((response,), {"reasoning": {"effort": "low"}}, reasoning_effort="low", enable_thinking=True),
    with_variables(
        CHATS,
        {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high", "enable_thinking": False}},
        reasoning_effort="low",
        enable_thinking=False,
    ),
    (CONVERSATIONS, {"parallel_tool_calls": False}, {"tool_choice": {"single_call": True}}),
    (CONVERSATIONS, {"tool_choice": "none"}, {"tool_choice": {"mode": "TOOL_MODE_NONE"}}),
    (CHATS, {"tools": [{"function": FUNCTION}]}, {"tools": [FUNCTION | {"parameters": "{}"}]}),
    ((response,), {"tools": [FUNCTION | {"type": "function"}]}, {"tools": [FUNCTION | {"parameters": "{}"}]}),
    shaped(ALL, {"structured_outputs": {"json": "{}"}}, json_schema="{}"),
    shaped(ALL, {"structured_outputs": {"json_object": True}}, json_schema='{"type":"object"}'),
    shaped(ALL, {"structured_outputs": {"regex": "a"}}, regex="a"),
    shaped(ALL, {"structured_outputs": {"choice": ["a"]}}, one_of={"texts": ["a"]}),
    shaped(ALL, {"structured_outputs": {"grammar": GRAMMAR}}, grammar=GRAMMAR),
    shaped(ALL, {"structured_outputs": {"structural_tag": text(TAG)}}, structural_tag=text(TAG)),
    *(
        shaped(ALL, {"structured_outputs": {"json": {}, name: value}}, json_schema="{}", **{name: value})
        for name, value in {
            "whitespace_pattern": "",
            "disable_any_whitespace": True,
            "disable_additional_properties": True,
        }.items()
    ),
    *(shaped(CHOICES, {name: GRAMMAR}, grammar=GRAMMAR) for name in ("guided_grammar", "grammar", "ebnf")),
    shaped(CHOICES, {"guided_json": {}, "guided_whitespace_pattern": " ?"}, json_schema="{}", whitespace_pattern=" ?"),
    shaped(CHOICES, {"structural_tag": TAG}, structural_tag=text(TAG)),
    shaped(
        CHOICES,
        {"response_format": {"type": "structural_tag"} | TAG},
        structural_tag=text({"type": "structural_tag"} | TAG),
    ),
]

# From a field's name to a value that is refused, and one that has no effect.
REFUSED = {
    ALL: {
        "use_beam_search": (True, False),
        "length_penalty": (2, 1.0),
        "thinking_token_budget": (0, -1),
        "repetition_detection": ({"max_pattern_size": 3, "min_count": 2}, {}),
        "logits_processors": (["a.b"], []),
        "logprob_token_ids": ([5], []),
        "watermarking": (True, False),
        "return_weight_versions": (True, False),
        "vllm_xargs": ({"a": 1}, {}),
    },
    CONVERSATIONS: {"chat_template": ("{{ messages }}", None)},
    (completion,): {"suffix": ("a", ""), "prompt_embeds": ("QUJD", None)},
    (response,): {
        "background": (True, False),
        "previous_response_id": ("resp_1", None),
        "prompt": ({"id": "1"}, None),
        "enable_response_messages": (True, False),
        "previous_input_messages": ([{}], []),
    },
}

HINTS = {
    "session_id": "s",
    "request_id": 5,
    "priority": 3,
    "service_tier": "flex",
    "store": True,
    "metadata": {"a": "b"},
    "max_tool_calls": 1,
    "stream_interval": 4,
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "explicit"},
    "spaces_between_special_tokens": False,
    "guided_decoding_backend": "outlines",
    "mm_payload": "none",
    "return_mm_kwargs": False,
    "return_token_offsets": True,
    "routed_experts_prompt_start": 1,
    "kv_transfer_params": {"do_remote_decode": True},
    "ec_transfer_params": {"a": 1},
}


@pytest.mark.parametrize(("routes", "fields", "expected"), OBEYED, ids=[",".join(row[1]) for row in OBEYED])
def test_a_field_reaches_the_llm_service(routes, fields, expected):
    for translate in routes:
        request = translate({})
        request.MergeFrom(json_format.ParseDict(expected, pb.GenerateRequest()))
        assert translate(fields) == request != translate({}), translate.__name__


@pytest.mark.parametrize(
    ("routes", "name", "asking", "neutral"),
    [
        pytest.param(routes, name, *values, id=name)
        for routes, fields in REFUSED.items()
        for name, values in fields.items()
    ],
)
def test_a_field_is_refused_unless_it_asks_for_nothing(routes, name, asking, neutral):
    for translate in routes:
        error = refusal(translate, {name: asking})
        assert (error.code, error.param) == ("unsupported", name) and name in error.message
        assert translate({name: neutral}) == translate({name: None}) == translate({})


@pytest.mark.parametrize("translate", ALL)
def test_hints_change_nothing(translate):
    assert translate(HINTS) == translate({})
    assert translate({"prompt_cache_key": "k"}).prompt_cache_key == "k"  # This one is passed on.


def test_a_text_completion_has_no_use_for_the_fields_of_templates_and_media():
    fields = {"chat_template": "a", "chat_template_kwargs": {"a": 1}, "media_io_kwargs": {"video": {"fps": 1}}}
    assert completion(fields) == completion({})


@pytest.mark.parametrize("field", [{"reasoning": {"text": "Hm."}}, {"reasoning_content": None}, {"task": "Hm."}])
def test_an_agent_may_send_back_its_whole_message_with_a_calls_result(field):
    def turn(**fields):
        call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
        return {"messages": [*said()["messages"], call | fields, {"role": "tool", "tool_call_id": "1", "content": "b"}]}

    assert chat(turn(**field)) == chat(turn())


@pytest.mark.parametrize(("translate", "tool"), [(chat, {"function": FUNCTION}), (response, FUNCTION)])
def test_a_deferred_tool_is_offered_like_any_other(translate, tool):
    tool = tool | {"type": "function"}
    assert translate({"tools": [tool | {"defer_loading": True}]}) == translate({"tools": [tool]})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(
            (said([{"type": kind}]), "messages[0].content[0].type")
            for kind in ("image_embeds", "audio_embeds", "video_embeds", "prompt_embeds", "thinking", "tool_reference")
        ),
        (said([{"type": "text", "text": "a", "image_embeds": "QUJD"}]), "messages[0].content[0].image_embeds"),
        (said([{"image_pil": "QUJD"}]), "messages[0].content[0].image_pil"),
        (said([{"type": "image_url", "image_url": None}]), "messages[0].content[0].image_url"),
        (said(role="narrator"), "messages[0].role"),
        (said(tools=[{"function": FUNCTION}]), "messages[0].tools"),
        ({"structured_outputs": {"lark": GRAMMAR}}, "structured_outputs"),
        ({"guided_grammar": GRAMMAR, "guided_regex": "a"}, "guided_grammar"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
    ],
)
def test_what_cannot_be_obeyed_within_a_field_is_located(fields, param):
    assert refusal(chat, fields).param == param


def test_other_forms_of_parts_and_messages():
    photo = chat(said([{"type": "image_url", "image_url": {"url": URL}}]))
    assert photo == chat(said([{"image_url": URL}])) == chat(said([{"type": "input_image", "image_url": URL}]))
    assert chat(said([{"type": "input_text", "text": "a"}])) == chat({}) != photo


def test_an_unfinished_answer_is_continued_in_responses():
    def items(status):
        return {"input": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "status": status}]}

    assert [response(items(each)).continue_final_message for each in ("incomplete", "completed")] == [True, False]


async def form(**fields):
    sent = httpx.Request("POST", "/", data=fields, files={"file": ("a.wav", b"a")})
    return await parse_form(Headers(sent.headers), sent.read())


@pytest.mark.parametrize(
    ("name", "asking", "neutral"),
    [
        *((name, "True", "False") for name in ("use_beam_search", "ignore_eos", "watermarking")),
        *((name, "de", "") for name in ("to_language", "transcript_mode")),
        ("max_completion_tokens", "10", ""),
        ("vllm_xargs", '{"a": 1}', "{}"),
    ],
)
async def test_a_transcriptions_field_is_refused_unless_it_asks_for_nothing(name, asking, neutral):
    with pytest.raises(Unsupported, match=name) as refused:
        await form(**{name: asking})
    assert refused.value.param == name
    assert await form(**{name: neutral}) == await form()


async def test_the_settings_of_beams_change_no_transcription_without_them():
    assert await form(n="5", length_penalty="1.3") == await form()


async def test_a_transcriptions_sampling_fields_reach_the_llm_service():
    fields = {"seed": 4, "top_p": 0.6, "top_k": 5, "min_p": 0.1, "temperature": 0.2, "repetition_penalty": 1.3}
    fields |= {"presence_penalty": 0.4, "frequency_penalty": 0.5}
    options = (await form(**fields, stream_include_usage="true")).options(False, "id")
    assert {name: getattr(options, name) for name in fields} == fields
    assert not (await form()).options(False, "id").HasField("seed")
