"""Private. Which inputs are tried: cases as plain data, boundaries and the sweep."""
