"""Padding-free pre-training and fine-tuning. docs/architecture.md lists the public names."""

__version__ = "0.1.0"
