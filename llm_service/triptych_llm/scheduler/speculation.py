"""One sequence's guesses at its next tokens, and how likely each is to be right."""

from collections import abc

from triptych_llm.speculation.drafter import Drafter

_LONGEST_DRAFT = 31
_LEAST_CHANCE = 0.1  # A less likely token is not computed, however cheap that seems.
_PRIORS = 0.4, 0.7, 0.85, 0.93, 0.97  # That a guess is right after 0, 1, 2 to 3, 4 to 7, and more right ones.
_CERTAIN_PRIOR = 0.99
_CERTAIN_PRIOR_GUESSES = 4  # Few, so that a drafter which is wrong to be certain is soon found out.
_REMEMBERED_GUESSES = 128


class _HitRate:
    """A moving average of how often one kind of guess was right."""

    def __init__(self, prior: float, num_guesses: float) -> None:
        """The prior weighs as much as that many guesses."""
        self.value = prior
        self._num_guesses = num_guesses

    def add(self, is_right: bool) -> None:
        self._num_guesses = min(self._num_guesses + 1, _REMEMBERED_GUESSES)
        self.value += (is_right - self.value) / self._num_guesses


class Speculation:
    """One sequence's drafter, and how far it can be trusted.

    A guess is likelier the more right ones came just before it. Guesses that were not computed are checked as well,
    against the tokens that come anyway. So a drafter that is wrong costs no rows, and is back as soon as it is right.
    """

    def __init__(self, drafter: Drafter, max_len: int) -> None:
        """`max_len` is the most tokens that the sequence may come to have."""
        self.proposal: list[int] = []
        self._drafter = drafter
        self._max_len = max_len
        self._num_certain = 0
        self._streak = 0  # Right guesses in a row, without the certain ones.
        self._rates = [_HitRate(prior, 1 / (1 - prior)) for prior in _PRIORS]  # Each weighs as one wrong guess.
        self._certain_rate = _HitRate(_CERTAIN_PRIOR, _CERTAIN_PRIOR_GUESSES)

    def propose(self, token_ids: abc.Sequence[int], vocab_size: float) -> list[float]:
        """Makes a new proposal. For each of its tokens that is likely enough, it gives the chance of acceptance."""
        most = min(_LONGEST_DRAFT, self._max_len - len(token_ids) - 1)
        self.proposal = self._drafter.propose(token_ids, most)[:most] if most > 0 else []
        self._num_certain = self._drafter.num_certain
        chances: list[float] = []
        chance = 1.0
        for number, token_id in enumerate(self.proposal):
            chance *= self._rate(number).value
            if chance < _LEAST_CHANCE or token_id >= vocab_size:  # As a prompt's placeholders may be.
                break
            chances.append(chance)
        return chances

    def learn(self, new_token_ids: abc.Sequence[int], num_drafted: int) -> None:
        """Takes the tokens of a step that computed the proposal's first `num_drafted`."""
        num_right = 0
        for guess, token_id in zip(self.proposal, new_token_ids, strict=False):
            self._rate(num_right).add(guess == token_id)
            if guess != token_id:
                break
            num_right += 1
        is_unbroken = self.proposal and num_right == min(len(self.proposal), len(new_token_ids))
        self._streak = self._streak + max(0, num_right - self._num_certain) if is_unbroken else 0
        self.proposal = []
        if num_drafted:
            self._drafter.verified(num_drafted, min(num_right, num_drafted))

    def _rate(self, number: int) -> _HitRate:
        """That of the proposal's nth token, if those before it are right."""
        if number < self._num_certain:
            return self._certain_rate
        streak = self._streak + number - self._num_certain
        return self._rates[min(streak.bit_length(), len(_PRIORS) - 1)]
