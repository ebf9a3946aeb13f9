"""The user's repository on disk: git, path globs, text files and our state folder."""
