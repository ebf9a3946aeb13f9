"""Shares a device among steps by their memory."""
