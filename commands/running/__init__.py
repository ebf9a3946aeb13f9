"""The way from a command's work to its verdict: caches, reuse, the run itself and its reports."""
