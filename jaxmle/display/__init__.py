"""Text, HTML and plots from plain numbers."""
