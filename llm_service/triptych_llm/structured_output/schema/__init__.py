"""From a JSON schema as people and generators write it, to one that llguidance takes.

`reader` makes a graph of nodes, and `writer` spells it in the keywords that llguidance implements. A value that matches
the result also matches the original. What cannot be kept is a `SchemaError`.
"""
