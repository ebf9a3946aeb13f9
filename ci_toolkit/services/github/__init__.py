"""GitHub's REST API, as far as we need it: workflow runs, their jobs and their logs."""

#: The most jobs in one matrix.
MATRIX_LIMIT = 256
