"""Make a retriever better on a corpus that nobody labelled. See docs/retrieval.md."""
