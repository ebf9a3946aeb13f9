"""All that we know about torch and JAX, with one module for each, private names included.

These modules answer from what the tests have loaded. They import no framework.
"""
