"""What every layer shares: the description of a call, checks, masks, and the C++ extension."""
