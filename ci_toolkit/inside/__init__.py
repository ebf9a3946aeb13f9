"""Code that runs in the user's interpreter: standard library only, Python 3.9 and later.

`start.py` is the entry. Whatever a cold test file loads from here is paid for by every file, so
`launch`, `probe` and `record` import only modules that an interpreter has built in.
"""
