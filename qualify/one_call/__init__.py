"""`qualify.record` and `qualify.check`: from a model in a running script to an entry's verdict."""
