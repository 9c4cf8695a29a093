"""Tokens in, shared work planned, logits out."""
