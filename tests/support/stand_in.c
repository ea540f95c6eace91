// A stand-in libcuda.so.1. cuda.bindings finds every driver function through this one entry
// point, and Python answers it.

typedef int (*Resolver)(const char* name, void** function, int version, unsigned long long flags,
                        int* status);

Resolver resolver;

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long flags,
                        int* status) {
  return resolver(name, function, version, flags, status);
}
