"""Other libraries' calling conventions, in terms of `attention`."""
