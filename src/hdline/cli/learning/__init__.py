"""From a table to something to learn: its features and targets, and how they are prepared."""
