"""The positions of a step's tokens."""

import numpy as np

from triptych_llm.worker.layout import Layout, positions_of


def test_an_answer_goes_on_from_its_prompts_largest_position_in_any_batch():
    image = Layout(prompt_positions=np.array([[0, 1, 1, 1, 1], [0, 1, 1, 2, 2], [0, 1, 2, 1, 2]]))
    chunks = [(Layout(), range(7, 9)), (image, range(1, 3)), (image, range(4, 7)), (image, range(8, 9))]
    expected = [[7, 8, 1, 1, 1, 3, 4, 6], [7, 8, 1, 1, 2, 3, 4, 6], [7, 8, 1, 2, 2, 3, 4, 6]]
    assert positions_of(chunks).tolist() == expected
