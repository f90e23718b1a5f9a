"""Hugging Face models, into our own modules and out again.

`families` says what each family is in our terms, in tables that `reading` and `writing` follow in opposite directions.
"""
