import json

import pytest

from support.checkpoints import byte_tokenizer
from support.scripts import TOOL_TAGS
from triptych_common.errors import InvalidRequest
from triptych_llm.request import Message, Request, Tool, Tools
from triptych_llm.structured_output.call_format import TAGGED
from triptych_llm.structured_output.compiler import GrammarCompiler
from triptych_llm.tokenizer import Tokenizer


async def test_a_tool_that_would_overflow_the_stack_is_refused_where_the_grammar_names_tokens():
    backend = byte_tokenizer()
    backend.add_tokens(TOOL_TAGS)
    tokenizer = Tokenizer(backend)
    chain = {"$ref": "#/0", "9000": {}} | {f"{i}": {"$ref": f"#/{i + 1}"} for i in range(9000)}
    tools = Tools((Tool("deep", "", json.dumps(chain), False, "tools[0]"),), "required")
    with pytest.raises(InvalidRequest, match="too complex"):
        await GrammarCompiler(tokenizer, tokenizer.size, {2}, TAGGED).logits_processors(
            Request((Message("user", ("a",)),), tools=tools)
        )
