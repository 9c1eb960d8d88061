"""The one form that a graph is brought into before any rewrite looks for its pattern."""
