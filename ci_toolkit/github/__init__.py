"""GitHub's REST API, as far as we need it: workflow runs, their jobs and their logs."""
