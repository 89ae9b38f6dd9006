"""Finds out from a request and its prompt whether the output may think, and where in its thinking it starts."""

from collections.abc import Sequence

from triptych_llm.reasoning.parser import Markers, Phase, ReasoningParser
from triptych_llm.request import Request
from triptych_llm.structured_output.grammar import needs_grammar
from triptych_llm.tokenizer import Tokenizer

_TAIL_TOKENS = 32  # More than any marker with its label and line breaks has, even spelled out.


def splits_reasoning(request: Request, markers: Markers | None) -> bool:
    """A request whose own grammar or stop string names a marker is written for an output that has it."""
    if markers is None or not request.messages or not request.output_options.split_reasoning:
        return False
    form = request.response_format
    grammars = form.texts if form and form.kind != "json_schema" else ()
    in_grammar = any(marker in text.replace("\\", "") for text in grammars for marker in markers.form.markers)
    return not in_grammar and not any(markers.form.closer in text for text in request.stopping.strings)


def reasoning_parser(
    request: Request, prompt_token_ids: Sequence[int], markers: Markers | None, tokenizer: Tokenizer
) -> ReasoningParser | None:
    """None if all of the output is the answer. Where thinking is not split off, a grammar leaves no room for it."""
    splits = splits_reasoning(request, markers)
    if markers is None or not request.messages or (needs_grammar(request) and not splits):
        return None
    phase = _phase_of_continued(request, markers, tokenizer) or _phase_after(prompt_token_ids, markers, tokenizer)
    if phase is Phase.ANSWER:
        return None
    silent_ids = tokenizer.silent_ids if request.output_options.skip_special_tokens else ()
    return ReasoningParser(markers, phase, splits, silent_ids)


def _phase_of_continued(request: Request, markers: Markers, tokenizer: Tokenizer) -> Phase | None:
    """None unless the output continues a message that has some text."""
    if not request.prompt_options.continue_final_message:
        return None
    last = request.messages[-1]
    if last.role != "assistant":
        return Phase.ANSWER
    text = tokenizer.escape_answer("".join(part for part in last.parts if isinstance(part, str)))
    if not text:
        return Phase.THINKING if last.reasoning else None
    is_open = text.rfind(markers.form.opener) > text.rfind(markers.form.closer)
    return Phase.THINKING if is_open else Phase.ANSWER


def _phase_after(prompt_token_ids: Sequence[int], markers: Markers, tokenizer: Tokenizer) -> Phase:
    """A template may end by opening the thinking, or by closing it so that there is none."""
    form = markers.form
    tail = prompt_token_ids[-_TAIL_TOKENS:]
    text = tokenizer.spell(tail)
    if text.rstrip().endswith((form.opener + form.label).rstrip()) and markers.opener_id in (None, *tail):
        return Phase.OPENED
    if text.rstrip().endswith(form.closer) and markers.closer_id in (None, *tail):
        return Phase.GAP if text.endswith(form.closer) else Phase.ANSWER
    return Phase.UNDECIDED
