"""Runs a layer on the tokens that a padding mask keeps, packed into one row."""
