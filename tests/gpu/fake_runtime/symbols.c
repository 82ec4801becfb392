// A stand-in for libamdhip64 and libcuda in tests. Each symbol has its real signature, and calls the function of
// tests/gpu/fake_runtime/runtime.py that plays its part, in the Python process that loaded the library.

typedef unsigned long long word;
typedef unsigned long size_t;

int PyGILState_Ensure(void);
void PyGILState_Release(int);
void* PyImport_ImportModule(const char*);
void* PyObject_CallMethod(void*, const char*, const char*, ...);
long PyLong_AsLong(void*);
void PyErr_Print(void);
void abort(void);

static int play(const char* symbol, const char* part, word* w) {
    int lock = PyGILState_Ensure();
    void* runtime = PyImport_ImportModule("tests.gpu.fake_runtime.runtime");
    void* status = runtime ? PyObject_CallMethod(runtime, "call", "ssKKKKKKKKKKK", symbol, part, w[0], w[1], w[2], w[3],
                                                 w[4], w[5], w[6], w[7], w[8], w[9], w[10])
                           : 0;
    if (!status) PyErr_Print(), abort();
    int code = PyLong_AsLong(status);
    PyGILState_Release(lock);
    return code;
}

#define W(x) ((word)(x))
#define SYMBOL(name, part, parameters, ...) \
    int name parameters { return play(#name, #part, (word[11]){__VA_ARGS__}); }
#define BOTH(hip, cuda, ...) SYMBOL(hip, __VA_ARGS__) SYMBOL(cuda, __VA_ARGS__)

BOTH(hipInit, cuInit, init, (unsigned flags), flags)
BOTH(hipDrvGetErrorName, cuGetErrorName, error_name, (int error, const char** name), error, W(name))
BOTH(hipGetDeviceCount, cuDeviceGetCount, device_count, (int* count), W(count))
BOTH(hipDeviceGet, cuDeviceGet, device, (int* device, int ordinal), W(device), ordinal)
BOTH(hipDeviceGetName, cuDeviceGetName, device_name, (char* name, int length, int device), W(name), length, device)
BOTH(hipDeviceGetAttribute, cuDeviceGetAttribute, attribute, (int* value, int which, int device), W(value), which, device)
SYMBOL(hipGetDevicePropertiesR0600, properties, (void* properties, int device), W(properties), device)
SYMBOL(cuDevicePrimaryCtxRetain, retain_context, (void** context, int device), W(context), device)
SYMBOL(cuCtxSetCurrent, set_context, (void* context), W(context))
BOTH(hipMalloc, cuMemAlloc_v2, allocate, (void** address, size_t size), W(address), size)
BOTH(hipFree, cuMemFree_v2, free, (void* address), W(address))
BOTH(hipMemcpyHtoD, cuMemcpyHtoD_v2, write, (void* to, const void* from, size_t size), W(to), W(from), size)
BOTH(hipMemcpyDtoH, cuMemcpyDtoH_v2, read, (void* to, void* from, size_t size), W(to), W(from), size)
BOTH(hipModuleLoadData, cuModuleLoadData, load_module, (void** module, const void* image), W(module), W(image))
BOTH(hipModuleGetFunction, cuModuleGetFunction, function, (void** function, void* module, const char* name),
     W(function), W(module), W(name))
BOTH(hipModuleLaunchKernel, cuLaunchKernel, launch,
     (void* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned lds,
      void* stream, void** parameters, void** extra),
     W(function), gx, gy, gz, bx, by, bz, lds, W(stream), W(parameters), W(extra))
BOTH(hipDeviceSynchronize, cuCtxSynchronize, synchronize, (void), 0)
