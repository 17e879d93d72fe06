from hypothesis import given
from hypothesis import strategies as st

from t2t_mtl.generation.label_trie import LabelForest, LabelTrie
from t2t_mtl.ragged import RaggedArray


def test_label_trie_has_one_node_for_a_shared_prefix():
    assert len(LabelTrie(RaggedArray.from_lists([[3, 4, 1], [3, 4, 5, 1], [3, 6, 1]]))) == 5


@given(
    labels=st.lists(st.lists(st.integers(2, 5), min_size=1, max_size=8), min_size=1, max_size=40),
    max_token_count=st.integers(1, 30),
)
def test_label_forest_partitions_labels_into_bounded_tries(labels, max_token_count):
    forest = LabelForest(RaggedArray.from_lists(labels), max_token_count)
    trie_labels = [label for trie in forest.tries for label in trie.labels.tolist()]
    assert len(trie_labels) == len(labels)
    assert [trie_labels[column] for column in forest.label_columns] == labels
    assert all(len(trie) <= max_token_count or len(trie.labels) == 1 for trie in forest.tries)
