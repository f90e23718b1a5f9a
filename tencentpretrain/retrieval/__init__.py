"""Search with a trained retriever: build an index, query it, and score the results."""
