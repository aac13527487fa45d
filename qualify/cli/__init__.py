"""Private. The `qualify` command, for the two jobs that are not tests."""
