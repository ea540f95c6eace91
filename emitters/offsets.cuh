// The offset of a field, as a constant. NVRTC has no offsetof, nor in 13.0 the builtin behind it.
#pragma once

#ifdef __CUDACC_RTC__
#define CUTFUSE_OFFSET(type, field) ((unsigned long long)__INTADDR__(&((type*)0)->field))
#else
#define CUTFUSE_OFFSET(type, field) __builtin_offsetof(type, field)
#endif
