"""Conversations: how files hold them, and how a model's template turns them into ids."""
