"""What counts as passed, and what runs again. Both the engine and spread lanes call these. Pure."""
