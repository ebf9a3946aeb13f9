"""Decides what is a secret, and hides it. The toolkit, its keepers and the probe all use this."""
