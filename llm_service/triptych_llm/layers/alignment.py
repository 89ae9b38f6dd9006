"""Where in the audio each token is spoken, as one head of cross-attention sees it."""

import torch
from torch import Tensor
from torch.nn import functional

_MEDIAN_WIDTH = 7


def alignment_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """[tokens, embeddings]: how much more a token attends to an embedding than the others do, smoothed over time.

    `queries` is [tokens, head_dim], with all of a sequence's tokens, and `keys` is [embeddings, head_dim].
    """
    weights = (queries.float() @ keys.T * keys.shape[1] ** -0.5).softmax(1)
    centred = weights - weights.mean(0)
    deviation = centred.square().mean(0).sqrt().clamp(min=torch.finfo(weights.dtype).tiny)
    return _median_filter(centred / deviation)


def _median_filter(scores: Tensor) -> Tensor:
    """Along each row. It bubble-sorts shifted copies as far as their middle, several times faster than `median`."""
    half = _MEDIAN_WIDTH // 2
    length = scores.shape[1]
    if length <= half:
        return scores
    padded = functional.pad(scores, (half, half), "reflect")
    shifted = [padded[:, shift : shift + length] for shift in range(_MEDIAN_WIDTH)]
    for last in range(_MEDIAN_WIDTH - 1, half - 1, -1):
        for index in range(last):
            pair = shifted[index : index + 2]
            shifted[index : index + 2] = torch.minimum(*pair), torch.maximum(*pair)
    return shifted[half]
