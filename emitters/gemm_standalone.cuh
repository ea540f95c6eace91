// For a kernel that is built outside the library. Only Python reads the exported layout, and the
// host code that nvcc generates cannot name those variables.
#pragma once

#ifndef __CUDACC_RTC__
#undef CUTFUSE_EXPORT
#define CUTFUSE_EXPORT(name, value)
#endif
