"""Runs a bundle on rented devices, through a helper process that never leaves one running."""
