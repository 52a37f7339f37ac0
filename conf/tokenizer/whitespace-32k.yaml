# One token for each run of 2 to 29 spaces, for code; 32,000 entries.
preset: whitespace-32k
