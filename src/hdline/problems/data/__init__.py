"""Multi-pass least squares on a user's own rows."""
