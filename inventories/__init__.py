"""What the user asks for, and the vocabulary that every other package shares."""
