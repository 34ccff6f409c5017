"""The public attention functions: from arguments to a `Problem`, and from there to a route."""
