import numpy as np
import pytest
import torch

from sft_core.model.attention import Segments
from sft_core.model.tree import build_tree, inputs_of, segment_lengths, tree_size
from sft_core.text.token_rows import Tokens
from tests.support.rows import random_tree


def test_a_tree_worked_out_by_hand():
    rows = ([1, 2, 3, 4, 9], [1, 2, 5, 6, 8], [7, 9], [1, 2, 3, 4, 8])
    tree = build_tree([Tokens.spanning(ids, [(len(ids) - 1, len(ids))]) for ids in rows])

    assert tree.ids.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert tree.positions.tolist() == [0, 1, 2, 3, 2, 3, 0]
    assert tree.query_offsets.tolist() == [0, 4, 6, 7]
    assert tree.keys.tolist() == [0, 1, 2, 3, 0, 1, 4, 5, 6]
    assert tree.key_offsets.tolist() == [0, 4, 8, 9]
    labels = list(zip(tree.label_places.tolist(), tree.label_ids.tolist(), strict=True))
    assert [labels[own[0]] for own in tree.labels_of] == [(3, 9), (5, 8), (6, 9), (3, 8)]


@pytest.mark.parametrize("seed", range(40))
def test_the_indices_that_cuda_gets_show_each_token_exactly_its_own_past(seed):
    sequences = random_tree(seed, vocabulary=3)
    tree = build_tree(sequences)
    segments = Segments(tree)
    _, keys, query_offsets, key_offsets, _ = segments.on(torch.device("cpu"))
    most_queries, most_keys = max(segments.query_lengths), max(segments.key_lengths)
    keys = keys.numpy() if segments.branches else np.arange(len(tree.ids))

    seen = []  # By FlashAttention's rule: causal, with the last query at the last key.
    for segment in range(len(query_offsets) - 1):
        own = keys[key_offsets[segment] : key_offsets[segment + 1]]
        queries = int(query_offsets[segment + 1] - query_offsets[segment])
        assert queries <= most_queries and len(own) <= most_keys
        seen += [tuple(tree.ids[own[: len(own) - queries + q + 1]]) for q in range(queries)]

    inputs = list(map(inputs_of, sequences))
    prefixes = {tuple(ids[:end]) for ids in inputs for end in range(1, len(ids) + 1)}
    assert sorted(seen) == sorted(prefixes)
    assert tree.positions.tolist() == [len(past) - 1 for past in seen]
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert tree_size(sequences) == len(prefixes)
    assert segment_lengths(sequences) == list(
        zip(segments.query_lengths, segments.key_lengths, strict=True)
    )
    for (ids, targets), labels in zip(sequences, tree.labels_of, strict=True):
        assert [seen[p] for p in tree.label_places[labels]] == [tuple(ids[:t]) for t in targets]
        assert tree.label_ids[labels].tolist() == ids[targets].tolist()
