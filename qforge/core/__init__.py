"""What every stage shares: the graph, the plan, the scheme, what ops are like, errors and events."""
