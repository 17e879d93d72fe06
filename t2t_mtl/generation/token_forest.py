"""Token sequences stored as prefix trees, so that a decoder computes each shared prefix once."""

import numpy as np

from t2t_mtl.ragged import RaggedArray


class TokenForest:
    """The distinct prefixes of some sequences. A node is the last token of one prefix.

    Nodes are numbered in preorder, so node `a` is `b` or an ancestor of it if `a <= b < subtree_ends[a]`.
    """

    def __init__(self, sequences: RaggedArray, group_indices: np.ndarray | None = None):
        """Sequences of different `group_indices` share no node, and each group's nodes are consecutive."""
        rows = sequences.split_rows()
        groups = np.zeros(len(rows), np.int64) if group_indices is None else group_indices
        self.paths = RaggedArray(np.empty(len(sequences.values), np.int64), sequences.lengths)
        """The node of each token of each sequence."""
        paths = self.paths.split_rows()
        subtree_ends = np.empty(len(sequences.values), np.int64)
        node_sequences = np.empty(len(sequences.values), np.int64)
        depths = np.empty(len(sequences.values), np.int64)
        node_count = 0
        previous = None
        for index in sorted(range(len(rows)), key=lambda index: (groups[index], rows[index].tobytes())):
            path = paths[index]
            shared_count = 0
            if previous is not None and groups[previous] == groups[index]:
                shared_count = count_shared_tokens(rows[previous], rows[index])
                path[:shared_count] = paths[previous][:shared_count]
            new_nodes = np.arange(node_count, node_count + len(path) - shared_count)
            node_count += len(new_nodes)
            path[shared_count:] = new_nodes
            node_sequences[new_nodes] = index
            depths[new_nodes] = np.arange(shared_count, len(path))
            subtree_ends[path] = node_count
            previous = index
        self.subtree_ends = subtree_ends[:node_count]
        self.depths = depths[:node_count]
        self.group_indices = groups[node_sequences[:node_count]]
        # Of one sequence that contains the node.
        self._path_starts = sequences.starts[node_sequences[:node_count]]
        self.token_ids = sequences.values[self._path_starts + self.depths]

    def __len__(self) -> int:
        return len(self.token_ids)

    def get_ancestors(self, node: int) -> np.ndarray:
        """Return the nodes from the root to the parent of `node`."""
        start = self._path_starts[node]
        return self.paths.values[start : start + self.depths[node]]

    def list_path_nodes(self, nodes: range) -> np.ndarray:
        """Return `nodes` and all their ancestors, in ascending order.

        In preorder, the ancestors of consecutive nodes are among them or are ancestors of the first one.
        """
        return np.concatenate([self.get_ancestors(nodes.start), np.arange(nodes.start, nodes.stop)])

    def build_path_table(self) -> np.ndarray:
        """Return `[node_count, max_depth + 1]`: each node's ancestors, and then itself repeated."""
        depths = np.minimum(np.arange(self.depths.max() + 1), self.depths[:, None])
        return self.paths.values[self._path_starts[:, None] + depths]


def count_shared_tokens(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
