"""Private. Turns evidence into a verdict, and writes the bundle, the page and the table."""
