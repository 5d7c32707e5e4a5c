"""The two sides of the end-to-end benchmark."""
