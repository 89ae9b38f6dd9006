"""What transformers' Gemma 4 needs to be the oracle."""

from support import oracle


def inputs(folder, parts, system, **processor_kwargs):
    """The processor would cut a recording off after one window, so it gets each window as a clip."""
    windows = [[*map(oracle.Audio, part.windows())] if isinstance(part, oracle.Audio) else [part] for part in parts]
    options = {"audio_kwargs": {"truncation": False}} | processor_kwargs
    return oracle.processor_inputs(folder, [each for own in windows for each in own], system, **options)


def same_ids_in_both_tables(model):
    """`oracle.logits` shows a placeholder in the answer to the first table. The layers' own must see it too."""
    text = model.model.language_model
    if hasattr(text, "embed_tokens_per_layer"):
        seen = []
        text.embed_tokens.register_forward_hook(lambda module, arguments, output: seen.append(arguments[0]))
        text.embed_tokens_per_layer.register_forward_pre_hook(lambda module, arguments: seen.pop())
