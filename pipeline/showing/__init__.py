"""Find documents in an output or in a pack, and lay them out token by token."""
