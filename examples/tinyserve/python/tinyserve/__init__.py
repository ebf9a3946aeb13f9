"""The numerics of a very small LLM server, in plain Python so that they run anywhere."""
