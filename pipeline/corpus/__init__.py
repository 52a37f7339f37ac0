"""Find a corpus's files, divide them into units of work, and read their records."""
