"""Hooks that make transformers' Llama 3.2 Vision compute what Meta's llama-models does.

Each replaces a result and does not adjust it, so it changes nothing in a release of transformers that is right.
"""

import torch


def follow_meta(model):
    _take_block_inputs_as_features(model.model.vision_model)
    text = model.model.language_model
    for number in text.config.cross_attention_layers:
        text.layers[number].register_forward_hook(_pass_by_tokens_without_an_image, with_kwargs=True)


def _take_block_inputs_as_features(vision):
    """The intermediate features are what the listed blocks are given. transformers 5.27 takes what they return."""
    block_inputs = {}  # By the block itself, since a copy of the model shares these hooks.

    def listed(module):
        return [module.transformer.layers[number] for number in module.config.intermediate_layers_indices]

    def record(block, args, kwargs):
        block_inputs[block] = args[0] if args else kwargs.get("hidden_states", kwargs.get("hidden_state"))  # 5.17's.

    def replace(module, args, output):
        features = output.last_hidden_state  # [batch, images, tiles, tokens, final and then intermediate features]
        *tiles, tokens, _ = features.shape
        stacked = torch.stack([block_inputs[block] for block in listed(module)], dim=-1).flatten(2)
        with_fillers = stacked.view(*tiles, -1, stacked.shape[-1])
        features[..., vision.config.hidden_size :] = with_fillers[..., :tokens, :]

    for block in listed(vision):
        block.register_forward_pre_hook(record, with_kwargs=True)
    vision.register_forward_hook(replace)


def _pass_by_tokens_without_an_image(layer, args, kwargs, output):
    """Meta zeroes both of the layer's terms for such a token. transformers zeroes only the MLP's."""
    sees_an_image = kwargs["full_text_row_masked_out_mask"][:, 0].bool()  # [batch, tokens, 1]
    return torch.where(sees_an_image, output, args[0])
