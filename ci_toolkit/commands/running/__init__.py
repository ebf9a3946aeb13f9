"""What several commands share: options, output, and the way from a plan to its reports."""
