"""The inputs of the chat models that transcribe, whose own processors do not take every prompt of the tests."""

import torch
from torch.nn import functional

from support import oracle

_RATE = 16000


def qwen3_asr_inputs(folder, parts, system):
    """The processor takes one recording for each text, so each is processed alone, and they are then joined."""
    tool = oracle.processor(folder)
    clips = [part.samples for part in parts if isinstance(part, oracle.Audio)]
    alone = [tool(text=[tool.audio_token], audio=[clip]) for clip in clips]
    text, *rest = oracle.chat_text(folder, parts, system).split(tool.audio_token)
    for each, after in zip(alone, rest, strict=True):
        text += tool.audio_token * each.input_ids.shape[1] + after
    inputs = dict(tool.tokenizer(text, return_tensors="pt"))
    for name in ("input_features", "input_features_mask") if alone else ():
        longest = max(each[name].shape[-1] for each in alone)
        inputs[name] = torch.cat([functional.pad(each[name], (0, longest - each[name].shape[-1])) for each in alone])
    return inputs


def voxtral_inputs(folder, parts, system):
    """The processor leaves a prompt's ids to mistral-common, which writes them like this."""
    opening = [1] if system is None else [1, 17, *voxtral_text(folder, system), 18]
    return voxtral_prompt(folder, [*opening, 3, *parts, 4])


def voxtral_text(folder, text):
    return oracle.tokenizer(folder).encode(text, add_special_tokens=False, split_special_tokens=True)


def voxtral_prompt(folder, parts):
    """The inputs for token ids, texts and Audio."""
    settings = {"sampling_rate": _RATE, "padding": True, "truncation": False, "pad_to_multiple_of": 30 * _RATE}
    ids, windows = [], []
    for part in parts:
        if isinstance(part, oracle.Audio):
            own = oracle.processor(folder)._retrieve_input_features(
                [part.samples], 3000, return_tensors="pt", **settings
            )
            windows.append(own)
            ids += [25, *[24] * 375 * len(own)]
        else:
            ids += voxtral_text(folder, part) if isinstance(part, str) else [part]
    return {"input_ids": torch.tensor([ids])} | ({"input_features": torch.cat(windows)} if windows else {})
