"""What the commands and the admin do for an operator."""
