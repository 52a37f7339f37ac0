"""The libraries that turn strings into ids, and the choice among them."""
