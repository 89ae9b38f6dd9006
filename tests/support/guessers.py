"""Drafters that know the answer, and get as much of it wrong as a test likes."""

import random


class Guesser:
    """Proposes the rest of `answer`, of which each token is right with the chance `accuracy`, and then more."""

    num_certain = 0

    def __init__(self, answer, num_prompt_tokens, accuracy=1.0, seed=0, most=100):
        self.answer = answer
        self.accuracy = accuracy
        self.steps = []  # How many were proposed and accepted in each.
        self._num_prompt_tokens = num_prompt_tokens
        self._random = random.Random(seed)
        self._most = most

    @property
    def num_accepted(self):
        return sum(accepted for _, accepted in self.steps)

    @property
    def num_rejected(self):
        return sum(proposed - accepted for proposed, accepted in self.steps)

    def propose(self, token_ids, most):
        rest = [*self.answer[len(token_ids) - self._num_prompt_tokens :], 2, 2, 2][: min(most, self._most)]
        return [token_id if self._random.random() < self.accuracy else token_id ^ 1 for token_id in rest]

    def verified(self, num_proposed, num_accepted):
        assert 0 <= num_accepted <= num_proposed > 0
        self.steps.append((num_proposed, num_accepted))


class BoldGuesser(Guesser):
    """Calls all its guesses certain, so that even bad ones are computed for a while."""

    num_certain = 100


def guess_answers(monkeypatch, answers, accuracy=0.85):
    """From now on each choice drafts from `answers(request)[choice]`. It gives a list that gains the drafters."""
    drafters = []

    async def attach(builder, request, prompt, sequence, prediction):
        for each, answer in zip(sequence.with_forks, answers(request), strict=True):
            drafters.append(BoldGuesser(answer, each.num_prompt_tokens, accuracy, seed=each.choice, most=7))
            each.draft_with(drafters[-1])
        return []

    monkeypatch.setattr("triptych_llm.serving.drafting.DrafterBuilder.attach", attach)
    return drafters
