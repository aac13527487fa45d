"""The `qualify` command, for the jobs that are not tests.

`main.py` parses the command line. `init`, `replay`, `verify`, `compare` and `package` each have
a file of that name, and the other files serve `init`.
"""
