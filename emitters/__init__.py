"""Pure functions from the IR to CUDA C++, and the headers that the C++ includes."""
