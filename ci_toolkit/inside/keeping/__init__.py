"""Starts steps, and ends every process that they leave behind."""
