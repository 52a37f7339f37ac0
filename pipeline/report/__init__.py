"""How statistics are shown: in a terminal, and as a page."""
