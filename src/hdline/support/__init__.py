"""What any part of the package may need: guarded arithmetic, checks, compilation and files."""
