"""Compile caches that outlast a run, and whose hits never hide an edit."""
