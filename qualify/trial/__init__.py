"""Private. One model under test: its file, its PyTorch reference and what was measured."""
