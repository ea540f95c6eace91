"""Finding the fastest tile config on a GPU, and remembering it."""
