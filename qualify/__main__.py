"""Lets `python -m qualify` do what the command `qualify` does."""

from qualify.cli.main import main

raise SystemExit(main())
