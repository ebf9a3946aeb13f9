"""The collector for suites: from registrations to jobs."""
