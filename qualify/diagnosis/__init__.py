"""Private. Explains a mismatch: the smallest case, the first wrong module and the likely cause."""
