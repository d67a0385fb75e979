"""Tune a rule's fields by gradients through the ODE."""
