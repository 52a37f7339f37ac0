"""Find what is damaged, what no snapshot needs, and what holds a blocked document."""
