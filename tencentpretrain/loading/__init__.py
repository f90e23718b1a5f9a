"""Which config, tokenizer and weights a command starts from."""
