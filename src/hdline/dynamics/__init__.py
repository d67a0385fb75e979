"""What an optimiser does to a problem's modes, as far as both engines and the theory need it."""
