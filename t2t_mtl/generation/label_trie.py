"""The prefix trees of a task's labels."""

import numpy as np

from t2t_mtl.ragged import RaggedArray

# Attention within a trie is quadratic in its nodes, and each node has logits for the whole vocabulary.
MAX_TRIE_TOKEN_COUNT = 256


class LabelTrie:
    """The distinct proper prefixes of the labels. Each node is one decoder position; node 0 is the root."""

    def __init__(self, labels: RaggedArray):
        """`labels` holds the token ids of each label, EOS token included."""
        token_prefixes = [tuple(label[:depth]) for label in labels.tolist() for depth in range(len(label))]
        node_indices = {prefix: index for index, prefix in enumerate(dict.fromkeys(token_prefixes))}
        self.labels = labels
        self.prefixes = list(node_indices)
        self.predicting_nodes = np.array([node_indices[prefix] for prefix in token_prefixes])
        """For each token of `labels`, the node whose logits predict it."""
        self.depths = np.array([len(prefix) for prefix in self.prefixes])
        self.paths = np.zeros((len(self), self.depths.max() + 1), np.int64)
        """`paths[node, depth]` is the node's ancestor at that depth, for depths up to its own."""
        for prefix, node in node_indices.items():
            for depth in range(len(prefix) + 1):
                self.paths[node, depth] = node_indices[prefix[:depth]]

    def __len__(self) -> int:
        return len(self.prefixes)

    def build_input_ids(self, start_token_id: int) -> np.ndarray:
        """Return the decoder's input token at each node."""
        return np.array([prefix[-1] if prefix else start_token_id for prefix in self.prefixes])


class LabelForest:
    """Labels divided among tries of bounded size, so that memory does not grow with their number."""

    def __init__(self, labels: RaggedArray, max_token_count: float = MAX_TRIE_TOKEN_COUNT):
        """Give each trie labels of at most `max_token_count` tokens in total, or a single label."""
        token_lists = labels.tolist()
        groups: list[list[int]] = [[]]
        token_count = 0
        # In lexicographic order, labels with a common prefix are adjacent.
        for label_index in sorted(range(len(labels)), key=token_lists.__getitem__):
            label_length = len(token_lists[label_index])
            if groups[-1] and token_count + label_length > max_token_count:
                groups.append([])
                token_count = 0
            groups[-1].append(label_index)
            token_count += label_length
        label_indices = [np.sort(group) for group in groups]
        self.labels = labels
        self.tries = [LabelTrie(labels.select_rows(indices)) for indices in label_indices]
        self.max_node_count = max(map(len, self.tries))
        self.label_columns = np.argsort(np.concatenate(label_indices))
        """For each of `labels`, its index among the labels of all the tries."""
