"""DocTags, the markup in which Docling's models write a page. Their tokenizers call its tags special tokens."""

import re
from collections.abc import Collection

_TAG = re.compile(
    r"""</?(
        doctag | text | title | caption | footnote | formula | code | picture | chart | smiles | paragraph | group
      | references? | section_header_level_\d | page_(header|footer|break) | (un)?ordered_list | list_item
      | form | checkbox_(un)?selected | key_value_region
      | otsl | [felux]cel | nl | ched | rhed | srow  # Of a table.
      | (loc|rec|key|value|link)_\d*
    )>?""",
    re.VERBOSE,
)


def doctags_among(special_tokens: Collection[str]) -> set[str]:
    """None at all, unless they are those of such a model."""
    return set(filter(_TAG.fullmatch, special_tokens)) if "<doctag>" in special_tokens else set()
