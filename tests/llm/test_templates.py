"""Chat templates: finding one, refusing what is none, and what one is given."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from support.checkpoints import byte_tokenizer
from triptych_common.errors import StartupError, Unsupported
from triptych_common.media import Detail, Modality
from triptych_common.models.checkpoint import Checkpoint
from triptych_llm.inputs.conversation import Conversation, Turn
from triptych_llm.inputs.template import ChatTemplate, find_template
from triptych_llm.request import MediaPart
from triptych_llm.structured_output.calls import TAGGED

JINJA = '{% for m in messages %}{{ m["role"] }}: {{ m.content }}\n{% endfor %}'
UNQUOTED = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"  # As JSON, it is still valid Jinja.
NAMED = [{"name": "tool_use", "template": "{{ tools }}"}, {"name": "default", "template": JINJA}]


@pytest.fixture(scope="module")
def apply():
    return PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer()).apply_chat_template


@pytest.fixture
def load(apply, tmp_path):
    def load(flag=None, tokenizers_own=None):
        return ChatTemplate(find_template(Checkpoint("", tmp_path), flag, tokenizers_own), apply, None)

    return load


@pytest.fixture(params=["file", "text"])
def load_flag(request, load, tmp_path):
    """Gives a text as --chat-template: directly, or in a file with a byte order mark and Windows' line ends."""

    def load_flag(text):
        (path := tmp_path / "template").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return load(str(path) if request.param == "file" else text)

    return load_flag


def greeting(template):
    return template.render(Conversation([Turn("user", ["Hi"])]))


@pytest.mark.parametrize(
    "stored",
    [
        {"chat_template": UNQUOTED},
        {"bos_token": None, "added_tokens_decoder": {"0": {"content": "<s>"}}, "chat_template": JINJA},
        {"chat_template": NAMED},
        {"chat_template": {"rag": "{{ documents }}", "default": JINJA}},
        NAMED,
        UNQUOTED,
    ],
    ids=["chat_template.json", "tokenizer_config.json", "named", "by name", "only the list", "only the string"],
)
def test_json_is_unwrapped(load_flag, stored):
    assert greeting(load_flag(json.dumps(stored, indent=2))) == greeting(load_flag(JINJA)) == "user: Hi\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps({"chat_template": NAMED[:1]}), "named `default`"),
        (json.dumps({"chat_template": None, "template": UNQUOTED}), "no template in it"),
        (json.dumps({"chat_template": UNQUOTED})[:-1] + ",}", "JSON that cannot be read"),
        (json.dumps({"chat_template": UNQUOTED})[1:-1], "JSON that cannot be read"),
        (json.dumps([{"name": "default", "template": UNQUOTED}])[:-1], "JSON that cannot be read"),
        (json.dumps(UNQUOTED)[1:-1], "as two characters"),
        ("{{ .Prompt }}", "not valid Jinja"),
        ("{{ prompt }}", "does not write the text"),
        ("{{ MODELS }}/template.jinja", "does not write the text"),
        ("{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}", "does not write"),
    ],
    ids=range(10),
)
def test_what_is_no_template_stops_the_start(load_flag, text, cause):
    with pytest.raises(StartupError, match=cause):
        load_flag(text)


@pytest.mark.parametrize("text", ["", "version https://git-lfs.github.com/spec/v1\n", "Entry not found"])
def test_a_file_without_jinja_stops_the_start(load, tmp_path, text):
    (path := tmp_path / "chat_template.jinja").write_text(text)
    with pytest.raises(StartupError, match="does not write the text"):
        load(str(path))


@pytest.mark.parametrize("flag", ["templates/chat.jinaj", "chatml", "", "."])
def test_a_mistyped_path_is_not_a_template(load, flag):
    with pytest.raises(StartupError, match="neither Jinja nor a file"):
        load(flag)


def test_tool_results_in_words_join_the_texts_that_meet():
    image = MediaPart(Modality.IMAGE, b"", Detail.HIGH, "")
    results = [Turn("tool", ["a", "b"]), Turn("tool", [image, image]), Turn("tool", [""])]
    (turn,) = Conversation(results).in_words(TAGGED, has_system=True).turns
    assert turn.parts == [
        "<tool_response>\na",
        "b\n</tool_response>\n<tool_response>\n",
        image,
        image,
        "\n</tool_response>\n<tool_response>\n</tool_response>",
    ]


def test_unusual_templates_are_taken(load):
    assert greeting(load('{"turns": {{ messages | tojson }} }')).startswith('{"turns": [{"role"')
    assert greeting(load("[INST] {{ messages[-1].content | lower }}")) == "[INST] hi"
    assert load("{{ raise_exception('no system') if messages[0].role != 'system' }}" + JINJA)


def test_a_models_own_named_templates(load, tmp_path):
    assert greeting(load(tokenizers_own={"tool_use": "{{ tools }}", "default": JINJA})) == "user: Hi\n"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": NAMED}))
    assert greeting(load()) == "user: Hi\n"


@pytest.mark.parametrize(("own", "cause"), [(None, "no chat template"), ("{{ prompt }}", "does not write the text")])
def test_a_model_without_a_good_template_of_its_own_refuses_only_chat(load, own, cause):
    template = load(tokenizers_own=own)
    with pytest.raises(Unsupported, match=cause):
        greeting(template)
