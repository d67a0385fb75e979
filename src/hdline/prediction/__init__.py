"""`predict`: the ODE, and real runs in its place wherever it is in doubt."""
