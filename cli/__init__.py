"""The `cutfuse` command."""
