"""What a finished path is worth."""
