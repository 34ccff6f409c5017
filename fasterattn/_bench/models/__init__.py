"""Runs a Hugging Face model on several attentions, for `compare` and for the suites of models."""
