"""Stores passes, and reuses one only when nothing that could affect it has changed."""
