"""What is removed from spans before they are stored or forwarded."""
