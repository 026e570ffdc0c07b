"""What the rewriting passes share: a program as a graph, terms over it, and the driver."""
