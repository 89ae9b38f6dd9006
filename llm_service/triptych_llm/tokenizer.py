"""A tokenizer for which a control token typed by a user is plain text.

A chat template mixes its own control tokens with users' text in one string. So a mark goes into every control
token that a user typed, before rendering; afterwards, the unmarked ones become secret aliases and the marks are
removed. Only aliases are recognised. The string is then tokenized once, so the ids are the model's own.
"""

import itertools
import os
import re
import secrets
from collections.abc import Container, Iterable, Sequence

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from triptych_llm.doctags import doctags_among

_TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_PIECE_CHARS = 1 << 15
_SPARE_TOKENS_PER_CUT = 64  # For a cut through a mark, and for the merges that change around a cut.
_MARK = f"\ue000{secrets.randbits(64)}\ue001"  # Digits survive a template's filters.


def without_marks(escaped: str) -> str:
    return escaped.replace(_MARK, "")


def _any_of(spellings: Iterable[str]) -> str:
    """A regex for the longest of these that is there.

    It is their trie. A flat list of hundreds would be tried whole at each `<`, for seconds and with the GIL held.
    """
    ordered = sorted(set(spellings), reverse=True)  # So that the empty one is tried last.
    if not ordered:
        return "(?!)"
    shared = os.path.commonprefix(ordered)  # noqa: RUF071  # They are not paths.
    if len(ordered) == 1:
        return re.escape(shared)
    branches = itertools.groupby((text.removeprefix(shared) for text in ordered), lambda rest: rest[:1])
    return f"{re.escape(shared)}(?:{'|'.join(_any_of(branch) for _, branch in branches)})"


class _Escape:
    """Marks these spellings in a text, and a beginning of one at its end, which the next part could complete.

    It ignores case, which a template may change.
    """

    def __init__(self, spellings: Iterable[str], tags: Iterable[str]) -> None:
        """`tags` are those that `every_initial` leaves whole."""
        lowered = {text.lower() for text in spellings}
        self._initials = {initial for text in lowered for initial in (text[0], text[0].upper())}
        initials_of_spellings = (
            f"{re.escape(initial)}(?=(?i:{_any_of(text[1:] for text in lowered if text[0] == initial.lower())}))"
            for initial in self._initials
        )
        self._pattern = re.compile("|".join(initials_of_spellings) or "(?!)")
        self._initial = re.compile(f"(?!{_any_of(tags)}){_any_of(self._initials)}")
        self._starts = {text[:end] for text in lowered for end in range(1, len(text))}
        self._ends = {text[start:] for text in lowered for start in range(1, len(text))}
        self._rests = "\0".join(text[1:] for text in lowered)
        self._longest = max(map(len, lowered), default=0)

    def __call__(self, text: str) -> str:
        if not any(initial in text for initial in self._initials):
            return text
        text = self._pattern.sub(lambda initial: initial[0] + _MARK, text)
        end = len(text.rstrip())  # Templates may trim.
        for start in range(max(0, end - self._longest), end):
            if text[start:end].lower() in self._starts:
                return text[:start] + "".join(char + _MARK for char in text[start:end]) + text[end:]
        return text

    def every_initial(self, text: str) -> str:
        """Marks whatever could begin a spelling, however the text after it is edited. Tags stay whole."""
        return self._initial.sub(lambda initial: initial[0] + _MARK, text)

    def at_start(self, text: str) -> str:
        """Marks the start of a text that could continue a spelling which began before it."""
        rest = text.lstrip()
        head = rest[: self._longest].rstrip().lower()
        if head and (head in self._rests or any(head[:end] in self._ends for end in range(1, len(head)))):
            return text.removesuffix(rest) + _MARK + rest
        return text


class Tokenizer:
    """Encodes prompts and decodes outputs. Safe on any thread.

    `escape` is for messages. It lets a tool tag be its token, since prompts that describe their own tools rely on
    that. `escape_answer` is for the assistant's own messages, and also lets through the markers that an answer's text
    can have. `escape_data` is for what tools are, take and return, which must not pass for any tag.

    `silent_ids` are the control tokens that an answer's text leaves out by default: all but the tool tags, and the
    markers that the checkpoint has as ordinary tokens.

    DocTags are what their models answer with and are asked with, so they pass every escape. `doctag_ids` has them.
    """

    def __init__(self, backend: Backend, placeholders: Iterable[str] = (), markers: Iterable[str] = ()) -> None:
        """Takes over `backend`.

        `placeholders` and `markers`, of thinking and calls, are control tokens even if the checkpoint does not say so.
        """
        self._backend = backend
        backend.no_truncation()
        backend.no_padding()
        vocabulary = backend.get_vocab()
        self.longest_token = max(map(len, vocabulary))
        self.size = max(vocabulary.values()) + 1
        backend.add_special_tokens([text for text in placeholders if text in vocabulary])
        special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        tags = sorted({*_TOOL_TAGS, *(set(markers) - special)})
        backend.add_special_tokens([tag for tag in tags if tag in vocabulary])
        controls = {i: token for i, token in backend.get_added_tokens_decoder().items() if token.special}
        self.silent_ids = frozenset(i for i, token in controls.items() if token.content not in tags)

        doctags = doctags_among(special)
        self.doctag_ids = frozenset(i for i, token in controls.items() if token.content in doctags)

        secret = secrets.token_hex(8)
        self._aliases = {token.content: f"\ue002{secret}{i}\ue003" for i, token in controls.items()}
        backend.add_tokens(
            [
                AddedToken(self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in controls.values()
            ]
        )
        backend.encode_special_tokens = True  # Which means: as text.
        self._real_ids = {backend.token_to_id(self._aliases[token.content]): i for i, token in controls.items()}
        guarded = self._aliases.keys() - doctags
        whole = [*tags, *doctags]
        self.escape = _Escape(guarded.difference(_TOOL_TAGS), whole)
        self.escape_answer = _Escape(guarded.difference(tags), whole)
        self.escape_data = _Escape(guarded, whole)
        self._control = re.compile(_any_of(self._aliases))
        self._absorbs_space = any(token.lstrip or token.rstrip for token in backend.get_added_tokens_decoder().values())

    def control_id(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling) if spelling in self._aliases else None

    def count_controls(self, text: str) -> int:
        return len(self._control.findall(text))

    def without_controls(self, text: str) -> str:
        return self._control.sub(" ", text)

    def num_added_tokens(self) -> tuple[int, int]:
        """How many tokens `add_special_tokens` puts before a text, and how many after it."""
        are_added = self._backend.encode("a").special_tokens_mask
        return are_added.index(0), are_added[::-1].index(0)

    def serialized(self) -> tuple[str, int]:
        """The tokenizer as a tokenizer.json, and its number of tokens. Those from `size` on are the aliases."""
        return self._backend.to_str(), self.size + len(self._aliases)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The token ids of a text. It recognises only the control tokens that did not pass through `escape`."""
        aliased = without_marks(self._control.sub(lambda control: self._aliases[control[0]], text))
        # The batch call is the one that lets go of the GIL.
        (encoding,) = self._backend.encode_batch_fast([aliased], add_special_tokens=add_special_tokens)
        return [self._real_ids.get(token, token) for token in encoding.ids]

    def surely_exceeds(self, text: str, num_tokens: int) -> bool:
        """Whether a text has more tokens than this, found by tokenizing only about that many, piece by piece.

        It is never true of a text that has no more. It may be false of one that has a little more.
        """
        added_by_cut = self.longest_token + _SPARE_TOKENS_PER_CUT  # A token that is cut may be spelled out.
        at_least = 0
        for start in range(0, len(text), _PIECE_CHARS):
            piece = text[start : start + _PIECE_CHARS]
            at_least += max(0, len(self.encode(piece.strip() if self._absorbs_space else piece)) - added_by_cut)
            if at_least > num_tokens:
                return True
        return False

    def has_text(self, token: int, shown: Container[int] = ()) -> bool:
        """False for the unused ids that pad a model's vocabulary, and for `silent_ids` other than those `shown`."""
        return token < self.size and (token not in self.silent_ids or token in shown)

    def decode(self, tokens: Sequence[int], shown: Container[int] = ()) -> str:
        with_text = [token for token in tokens if self.has_text(token, shown)]
        return str(self._backend.decode(with_text, skip_special_tokens=False))

    def vocabulary_entries(self, tokens: Iterable[int]) -> list[str]:
        """Each token as the vocabulary writes it, such as `Ġcat`. An unused id has the empty string."""
        return [(token < self.size and self._backend.id_to_token(token)) or "" for token in tokens]

    def spell(self, tokens: Sequence[int]) -> str:
        """Like `decode`, but with the control tokens."""
        known = [token for token in tokens if token < self.size]
        return str(self._backend.decode_batch([known], skip_special_tokens=False)[0])  # Without the GIL.
