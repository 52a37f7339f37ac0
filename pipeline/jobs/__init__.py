"""A job is phases of tasks and a commit. This package has the runner, and the processes that make tasks."""
