"""The two pre-training commands, for any objective: writing a dataset, and fitting a model to one."""
