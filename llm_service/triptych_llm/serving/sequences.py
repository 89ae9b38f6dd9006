"""Makes the engine's sequences for a Generate request."""

import dataclasses
import secrets
from collections.abc import Sequence

from triptych_common.errors import ContextLengthExceeded
from triptych_llm.engine.detokenizer import Detokenizer
from triptych_llm.engine.sequence_state import SequenceState
from triptych_llm.engine.stop_checker import StopChecker
from triptych_llm.inputs.prompt import Prompt
from triptych_llm.reasoning.parser import ReasoningParser
from triptych_llm.request import Request, SamplingParams
from triptych_llm.scheduler.encoder_inputs import EncoderInput, EncoderInputTracker
from triptych_llm.serving.prompt_logprobs import predicted_indices
from triptych_llm.serving.seeds import SeedSource
from triptych_llm.serving.served_model import ChatConfig, ServedModel
from triptych_llm.worker.sampler import LogitsProcessor, SamplerConfig


class SequenceBuilder:
    """Gives each choice of a request its sampler, its detokenizer and its stop checker. Use it from the event loop."""

    def __init__(self, model: ServedModel, chat: ChatConfig, prefix_caching: bool) -> None:
        self._tokenizer = model.tokenizer
        self._limits = model.limits
        self._chat = chat
        self._prefix_caching = prefix_caching
        self._seeds = SeedSource(model.seed)

    def build(
        self,
        request: Request,
        prompt: Prompt,
        media: Sequence[EncoderInput],
        processors: Sequence[Sequence[LogitsProcessor]],
        reasoning: ReasoningParser | None,
    ) -> SequenceState:
        """The first choice, which has the others as its forks. `processors` has those of each choice."""
        params = self._seeds.seeded(self._sampling_params(request), prompt.token_ids, media, request.tenant)
        first, *others = (
            SamplerConfig(
                params=_for_choice(params, choice),
                prompt_token_ids=prompt.token_ids,
                min_tokens=request.stopping.min_tokens,
                stop_token_ids=request.stopping.stop_token_ids(self._chat.eos_token_ids),
                top_logprobs=request.output_options.top_logprobs,
                top_prompt_logprobs=request.output_options.prompt_logprobs or 0,
                logits_processors=own,
            )
            for choice, own in enumerate(processors)
        )
        detokenizer = Detokenizer(self._tokenizer, prompt.token_ids, self.shown_controls(request, reasoning))
        stop_checker = StopChecker(request.stopping, self._chat.eos_token_ids, self._max_tokens(request, prompt, media))
        # Choices share blocks through the prefix cache. Where that is off, no other request may find them.
        salt = request.cache_salt if self._prefix_caching else secrets.token_hex()
        sequence = SequenceState(
            prompt.token_ids,
            media,
            prompt.layout,
            first,
            detokenizer,
            stop_checker,
            salt,
            request.lora.number,
            request.tenant,
        )
        sequence.reasoning = reasoning
        sequence.request_key = (request.tenant, request.group) if request.group else sequence.id
        closers = self._chat.eos_token_ids.intersection(prompt.token_ids)
        sequence.first_message_end = min(map(prompt.token_ids.index, closers), default=0)
        if request.output_options.prompt_logprobs is not None:
            sequence.unscored = predicted_indices(prompt, self._chat.vocab_size)
        for sampler in others:
            sequence.add_fork(sampler)
        return sequence

    def shown_controls(self, request: Request, reasoning: ReasoningParser | None) -> frozenset[int]:
        """The control tokens that the detokenizer spells out. Parsers need their markup, but a lead hides a call."""
        form = self._chat.call_format
        shown: set[int | None] = set() if request.output_options.skip_special_tokens else {*self._tokenizer.silent_ids}
        if request.output_options.shows_doctags:
            shown.update(self._tokenizer.doctag_ids)
        if request.tools.allowed:
            shown.update(map(self._tokenizer.control_id, form.tags))
            shown.discard(self._tokenizer.control_id(form.lead))
        if reasoning and reasoning.splits:
            shown.update(reasoning.markers.token_ids)
        return frozenset(token_id for token_id in shown if token_id is not None)

    def _sampling_params(self, request: Request) -> SamplingParams:
        """Where tools are shown but may not be called, the call's opener is banned."""
        params = request.sampling
        opener = self._tokenizer.control_id(self._chat.call_format.opener)
        if request.tools.offered and not request.tools.allowed and opener is not None:
            return dataclasses.replace(params, logit_bias={**params.logit_bias, opener: -100})
        return params

    def _max_tokens(self, request: Request, prompt: Prompt, media: Sequence[EncoderInput]) -> int:
        runs = EncoderInputTracker(media, len(prompt.token_ids)).runs() if self._limits.cache.two_way_media else []
        longest_run = max(map(len, runs), default=0)
        context = self._limits.context(prompt.layout.cross_len, longest_run)
        if (room := context - len(prompt.token_ids)) < 1:
            raise ContextLengthExceeded(
                f"The prompt has {len(prompt.token_ids)} tokens, but beside an image of {longest_run} the KV cache "
                f"holds only {context}, the answer included (--kv-cache-memory).",
                "messages",
            )
        default = max(self._chat.default_max_tokens or room, request.stopping.min_tokens)
        asked = request.stopping.max_tokens
        return min(room, default if asked is None else asked, self._chat.max_tokens or room)


def _for_choice(params: SamplingParams, choice: int) -> SamplingParams:
    """Each choice has its own seed."""
    return dataclasses.replace(params, seed=params.seed + choice) if choice and params.seed is not None else params
