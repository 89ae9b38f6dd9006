"""Finds out from a request and its prompt whether the output may think, and where in its thinking it starts."""

from collections.abc import Sequence

from triptych_llm.inputs.builder import PromptBuilder
from triptych_llm.reasoning.parser import Markers, Phase, ReasoningParser
from triptych_llm.request import Request
from triptych_llm.structured_output.grammar import needs_grammar
from triptych_llm.tokenizer import Tokenizer

_TAIL_TOKENS = 32  # More than any marker with its label and line breaks has, even spelled out.


class ThinkingRules:
    """Those of one model that can think. Safe on any thread."""

    def __init__(self, markers: Markers, tokenizer: Tokenizer, prompts: PromptBuilder) -> None:
        self._markers = markers
        self._form = markers.form
        self._tokenizer = tokenizer
        self._prompts = prompts

    def splits(self, request: Request) -> bool:
        """A request whose own grammar or stop string names a marker is written for an output that has it."""
        if not request.messages or not request.output_options.split_reasoning:
            return False
        output = request.response_format
        grammars = output.texts if output and output.kind != "json_schema" else ()
        in_grammar = any(self._form.is_in(text.replace("\\", "")) for text in grammars)
        return not in_grammar and not any(self._form.closer in text for text in request.stopping.strings)

    def parser(self, request: Request, prompt_token_ids: Sequence[int]) -> ReasoningParser | None:
        """None if all of the output is the answer.

        Under a grammar that is so if the thinking is not split off, or if the model does not mean to think. Its opener
        could otherwise be the likeliest of the few tokens left, and it might never close what it had to open.
        """
        splits = self.splits(request)
        phase = self._phase_of_continued(request) or self._phase_after(prompt_token_ids)
        if phase is Phase.ANSWER or not request.messages:
            return None
        if needs_grammar(request):
            is_forced = phase is Phase.UNDECIDED and not self._means_to_think(request, prompt_token_ids)
            if is_forced or not splits:
                return None
        silent_ids = self._tokenizer.silent_ids if request.output_options.skip_special_tokens else ()
        return ReasoningParser(self._markers, phase, splits, silent_ids)

    def _means_to_think(self, request: Request, prompt_token_ids: Sequence[int]) -> bool:
        switch_id = self._tokenizer.control_id(self._form.switch)
        is_switched_on = switch_id is None or switch_id in prompt_token_ids
        return self._markers.are_expected and is_switched_on and not self._prompts.turns_thinking_off(request)

    def _phase_of_continued(self, request: Request) -> Phase | None:
        """None unless the output continues a message that has some text."""
        if not request.messages or not request.prompt_options.continue_final_message:
            return None
        last = request.messages[-1]
        if last.role != "assistant":
            return Phase.ANSWER
        text = self._tokenizer.escape_answer("".join(part for part in last.parts if isinstance(part, str)))
        if not text:
            return Phase.THINKING if last.reasoning else None
        is_open = text.rfind(self._form.opener) > text.rfind(self._form.closer)
        return Phase.THINKING if is_open else Phase.ANSWER

    def _phase_after(self, prompt_token_ids: Sequence[int]) -> Phase:
        """A template may end by opening the thinking, or by closing it so that there is none."""
        tail = prompt_token_ids[-_TAIL_TOKENS:]
        text = self._tokenizer.spell(tail)
        if self._form.is_opened_by(text) and self._markers.opener_id in (None, *tail):
            return Phase.OPENED
        if text.rstrip().endswith(self._form.closer) and self._markers.closer_id in (None, *tail):
            return Phase.GAP if text.endswith(self._form.closer) else Phase.ANSWER
        return Phase.UNDECIDED
