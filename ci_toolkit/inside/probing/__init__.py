"""Watches a test file from inside its interpreter, and records what it ran.

Every file that starts cold pays for the imports of `launch`, `probe` and `record`, so those use
only modules that an interpreter has built in.
"""
