"""The kinds of work. Each turns its config into items, and planned items into jobs."""
