"""Tidies a graph after other passes."""

from torch.fx import Graph

from torchweld._compiler.graph import edit, walk


class CleanupPass:
    """Erases nodes that nothing reads, and checks that the graph is well formed."""

    def __call__(self, graph: Graph) -> None:
        if not walk.first_unsafe_write(graph):
            edit.erase_unread(graph.nodes)
        graph.lint()
