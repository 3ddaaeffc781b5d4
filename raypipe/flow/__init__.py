"""Who may work on what, as plain state machines."""
