"""Find what an output still holds of the documents in a blocklist."""
