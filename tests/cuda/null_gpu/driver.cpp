// A stand-in for the CUDA driver, the runtime and cuBLAS. It accepts every call and computes
// nothing, but it accounts for device memory, lists the kernels in each captured graph, refuses
// to replay a graph whose cuBLAS workspace is gone, and notes the kernels that spill registers.
// Functions that only have to succeed are listed in no_ops.txt.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>

#define API extern "C"

// ---- The card ----

static const int SM = atoi(getenv("NULL_GPU_SM"));
static const size_t TOTAL = (size_t)atol(getenv("NULL_GPU_MIB")) << 20;
static const size_t CONTEXT = 600 << 20;  // what a real driver takes before the first tensor
static const int PROCESSORS = SM == 90 ? 132 : SM == 80 ? 108 : SM == 75 ? 40 : 128;
static const int SHARED_MEMORY = SM == 90 ? 233472 : SM == 80 ? 167936 : SM == 75 ? 65536 : 102400;
static const int BLOCK_SHARED_MEMORY = SHARED_MEMORY - (SM < 80 ? 0 : 1024);
static const int THREADS = SM == 90 || SM == 80 ? 2048 : SM == 75 ? 1024 : 1536;  // on one processor

API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  memset(p, 0, sizeof *p);
  snprintf(p->name, sizeof p->name, "the null GPU (sm_%d)", SM);
  p->major = SM / 10;
  p->minor = SM % 10;
  p->totalGlobalMem = TOTAL;
  p->multiProcessorCount = PROCESSORS;
  p->warpSize = 32;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxThreadsPerMultiProcessor = THREADS;
  p->regsPerMultiprocessor = p->regsPerBlock = 65536;
  p->sharedMemPerBlock = 49152;
  p->sharedMemPerMultiprocessor = SHARED_MEMORY;
  p->sharedMemPerBlockOptin = BLOCK_SHARED_MEMORY;
  p->l2CacheSize = 50 << 20;
  p->maxBlocksPerMultiProcessor = 32;
  p->memoryBusWidth = 5120;
  p->maxGridSize[0] = 2147483647;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  return cudaSuccess;
}

// The runtime and the driver number their attributes alike.
static int attribute(int name) {
  switch (name) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1755000;
    case cudaDevAttrMultiProcessorCount: return PROCESSORS;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return THREADS;
    case cudaDevAttrComputeCapabilityMajor: return SM / 10;
    case cudaDevAttrComputeCapabilityMinor: return SM % 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_MEMORY;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return BLOCK_SHARED_MEMORY;
    default: return 1;
  }
}

// Most queries write one value and succeed. Success is 0 in all of these libraries.
template <typename Result, typename T, typename Value>
static Result answer(T* target, Value value) {
  *target = (T)value;
  return (Result)0;
}
#define RUNTIME answer<cudaError_t>
#define DRIVER answer<CUresult>

API cudaError_t cudaDeviceGetAttribute(int* v, cudaDeviceAttr a, int) { return RUNTIME(v, attribute(a)); }
API cudaError_t cudaGetDeviceCount(int* count) { return RUNTIME(count, 1); }
API cudaError_t cudaGetDevice(int* device) { return RUNTIME(device, 0); }
API cudaError_t cudaDriverGetVersion(int* version) { return RUNTIME(version, 13000); }
API cudaError_t cudaRuntimeGetVersion(int* version) { return RUNTIME(version, 13000); }
API CUresult cuDeviceGetAttribute(int* v, CUdevice_attribute a, CUdevice) { return DRIVER(v, attribute(a)); }
API CUresult cuDriverGetVersion(int* version) { return DRIVER(version, 13000); }
API CUresult cuDeviceGet(CUdevice* device, int) { return DRIVER(device, 0); }
API CUresult cuCtxGetDevice(CUdevice* device) { return DRIVER(device, 0); }
API CUresult cuCtxGetCurrent(CUcontext* context) { return DRIVER(context, 8); }
API CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return DRIVER(active, 1);
}
API int nvmlDeviceGetCount_v2(unsigned* count) { return answer<int>(count, 1); }
API int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return answer<int>(count, 0); }

static int succeed() { return 0; }
static void* look_up(const char* name) {
  void* function = dlsym(RTLD_DEFAULT, name);
  return function ? function : (void*)succeed;
}
API cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                 unsigned long long, cudaDriverEntryPointQueryResult* found) {
  if (found) *found = cudaDriverEntryPointSuccess;
  return RUNTIME(function, look_up(name));
}
API CUresult cuGetProcAddress_v2(const char* name, void** function, int, cuuint64_t,
                                 CUdriverProcAddressQueryResult* found) {
  if (found) *found = CU_GET_PROC_ADDRESS_SUCCESS;
  return DRIVER(function, look_up(name));
}

// ---- Errors ----

static thread_local cudaError_t last_error;

API cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
API const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorStreamCaptureUnsupported) return "operation not permitted when stream is capturing";
  if (error == cudaErrorIllegalAddress) return "a graph points at memory that has been freed";
  return "an error of the null GPU";
}
API const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// ---- Memory ----

// Device addresses lie where the host has nothing mapped, so that reading one crashes.
static const size_t FIRST_ADDRESS = 1ull << 45, PAGE = 2 << 20;
static size_t used = CONTEXT, next_address = FIRST_ADDRESS;
static std::mutex memory_lock;
// The containers are never destroyed, since torch still calls in while the process exits.
static auto& block_sizes = *new std::map<size_t, size_t>;

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }
static bool is_on_device(size_t address) { return address / FIRST_ADDRESS == 1; }

static bool is_mapped(size_t address) {
  std::lock_guard<std::mutex> guard(memory_lock);
  auto after = block_sizes.upper_bound(address);
  return after != block_sizes.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

API cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  std::lock_guard<std::mutex> guard(memory_lock);
  bytes = whole_pages(bytes);
  if (used + bytes > TOTAL) return last_error = cudaErrorMemoryAllocation;
  used += block_sizes[next_address] = bytes;
  next_address += bytes;
  return RUNTIME(pointer, next_address - bytes);
}
API cudaError_t cudaFree(void* pointer) {
  std::lock_guard<std::mutex> guard(memory_lock);
  used -= block_sizes[(size_t)pointer];
  block_sizes.erase((size_t)pointer);
  return cudaSuccess;
}
API CUresult cuMemAlloc_v2(CUdeviceptr* pointer, size_t bytes) { return (CUresult)cudaMalloc((void**)pointer, bytes); }
API CUresult cuMemFree_v2(CUdeviceptr pointer) { return (CUresult)cudaFree((void*)pointer); }
API cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = TOTAL;
  return RUNTIME(free, TOTAL - used);
}
API cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return RUNTIME(pointer, aligned_alloc(4096, (bytes + 4095) / 4096 * 4096));
}
API cudaError_t cudaFreeHost(void* pointer) {
  free(pointer);
  return cudaSuccess;
}
API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  memset(attributes, 0, sizeof *attributes);
  if (is_on_device((size_t)pointer)) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}
// Triton asks this of every argument, so a CPU tensor given to a kernel fails as on a card.
API CUresult cuPointerGetAttribute(void* data, CUpointer_attribute, CUdeviceptr pointer) {
  return is_on_device(pointer) ? DRIVER((CUdeviceptr*)data, pointer) : CUDA_ERROR_INVALID_VALUE;
}

// ---- Streams and graphs ----

struct Graph {
  size_t nodes = 0;
  std::string names;
  std::set<size_t> workspaces;
};

static bool capturing;
static cudaStream_t captured_stream;
static unsigned long long capture_id;
static Graph* captured = new Graph;  // the latest

static int launch(const char* name) {
  if (capturing) {
    captured->nodes++;
    captured->names.append(name ? name : "unnamed").append("\n");
  }
  return 0;
}

// The kernels and copies of the graph that was captured last, one a line.
API const char* null_gpu_last_graph() { return captured->names.c_str(); }

API cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  capturing = true;
  captured_stream = stream;
  capture_id++;
  captured = new Graph;
  return cudaSuccess;
}
API cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capturing = false;
  return RUNTIME(graph, captured);
}
API cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return RUNTIME(count, ((Graph*)graph)->nodes);
}
API cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  for (size_t workspace : ((Graph*)executable)->workspaces)
    if (!is_mapped(workspace)) return last_error = cudaErrorIllegalAddress;
  return cudaSuccess;
}
API cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return RUNTIME(executable, graph);
}
API cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return RUNTIME(status, capturing && stream == captured_stream);
}
API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                         cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (id) *id = capture_id;
  return cudaStreamIsCapturing(stream, status);
}
API cudaError_t cudaDeviceSynchronize() {
  return capturing ? last_error = cudaErrorStreamCaptureUnsupported : cudaSuccess;
}
API cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return stream == captured_stream ? cudaDeviceSynchronize() : cudaSuccess;
}
API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return RUNTIME(stream, malloc(64)); }
API cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return RUNTIME(priority, 0); }
API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return RUNTIME(greatest, -5);
}
API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return RUNTIME(event, 64); }
API cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return RUNTIME(milliseconds, 5); }

// ---- Copies and kernels ----

// Results read as zeros. A single byte reads as true, so that checks such as `isfinite().all()` pass.
API cudaError_t cudaMemcpyAsync(void* target, const void*, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  if (kind == cudaMemcpyDeviceToHost) {
    // Pages that are given back read as zeros, so a model that moves to the host takes no memory.
    char *start = (char*)target, *first = start + (-(size_t)start & 4095);
    size_t pages = bytes < 1 << 20 ? 0 : (start + bytes - first) & ~(size_t)4095;
    if (pages && madvise(first, pages, MADV_DONTNEED) == 0) {
      memset(start, 0, first - start);
      memset(first + pages, 0, start + bytes - first - pages);
    } else {
      memset(target, bytes == 1, bytes);
    }
  }
  return (cudaError_t)launch("copy");
}
API cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(target, source, bytes, kind, 0);
}
API cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return (cudaError_t)launch("memset"); }

// Libraries register their kernels while they load, which may be before this file's globals exist.
static auto& kernel_names() {
  static auto& names = *new std::unordered_map<const void*, const char*>;
  return names;
}
API void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
API void __cudaRegisterFunction(void**, const char* function, char*, const char* name) { kernel_names()[function] = name; }
API int __cudaGetKernel(const void** kernel, const void* function) { return answer<int>(kernel, function); }
API int __cudaLaunchKernel(const void* function) { return launch(capturing ? kernel_names()[function] : nullptr); }
API cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t, cudaStream_t) {
  return (cudaError_t)__cudaLaunchKernel(function);
}
API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void* function, void**) {
  return (cudaError_t)__cudaLaunchKernel(function);
}
API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  memset(attributes, 0, sizeof *attributes);
  attributes->ptxVersion = attributes->binaryVersion = SM == 89 ? 86 : SM;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}
API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return RUNTIME(blocks, 4);
}

// Triton's kernels go through the driver, and a module holds one of them.
struct Kernel {
  std::string name;
  unsigned stack_bytes;  // a thread's, for the values that do not fit in its registers
  bool is_noted = false;
};
static auto& spilling = *new std::string;

// The kernels that have been launched and that spill registers, one a line.
API const char* null_gpu_spilling() { return spilling.c_str(); }

// A cubin is an ELF file. Its section ".nv.info" has records of a format, an attribute and a size.
static unsigned stack_bytes(const char* cubin) {
  const int SIZED_FORMAT = 4, FRAME_SIZE = 0x11;
  auto header = (const Elf64_Ehdr*)cubin;
  auto sections = (const Elf64_Shdr*)(cubin + header->e_shoff);
  const char* names = cubin + sections[header->e_shstrndx].sh_offset;
  unsigned most = 0;
  for (auto section = sections; section < sections + header->e_shnum; section++) {
    if (strcmp(names + section->sh_name, ".nv.info")) continue;
    const char *record = cubin + section->sh_offset, *end = record + section->sh_size;
    for (; record < end; record += 4 + (record[0] == SIZED_FORMAT ? *(uint16_t*)(record + 2) : 0))
      if (record[1] == FRAME_SIZE) most = std::max(most, *(unsigned*)(record + 8));
  }
  return most;
}

API CUresult cuModuleLoadData(CUmodule* module, const void* cubin) {
  return DRIVER(module, new Kernel{"", stack_bytes((const char*)cubin)});
}
API CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  std::string cubin(std::istreambuf_iterator<char>(file), {});
  return file ? cuModuleLoadData(module, cubin.data()) : CUDA_ERROR_FILE_NOT_FOUND;
}
API CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ((Kernel*)module)->name = name;
  return DRIVER(function, module);
}
API CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction function) {
  if (name == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES) return DRIVER(value, ((Kernel*)function)->stack_bytes);
  return DRIVER(value, name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : name == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}
API CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned y, unsigned z, unsigned, unsigned, unsigned,
                            unsigned shared, CUstream, void**, void**) {
  if (y > 65535 || z > 65535 || shared > BLOCK_SHARED_MEMORY) return CUDA_ERROR_INVALID_VALUE;
  auto kernel = (Kernel*)function;
  if (kernel->stack_bytes && !kernel->is_noted) {
    kernel->is_noted = true;
    spilling += kernel->name + ": " + std::to_string(kernel->stack_bytes) + " bytes\n";
  }
  return (CUresult)launch(kernel->name.c_str());
}
API CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void**, void**) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, 1, 1, 1, c->sharedMemBytes, 0, 0, 0);
}

API int cublasCreate_v2(void** handle) { return answer<int>(handle, calloc(1, 8)); }
API int cublasLtCreate(void** handle) { return answer<int>(handle, malloc(8)); }
API int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* result, int* count) {
  memset(result, 0, 96);  // one cublasLtMatmulHeuristicResult_t
  return answer<int>(count, 1);
}

static int multiply(const char* name, size_t workspace) {
  if (capturing && workspace) captured->workspaces.insert(workspace);
  return launch(name);
}
// A handle holds the address of its workspace.
API int cublasSetWorkspace_v2(size_t* handle, size_t workspace) { return answer<int>(handle, workspace); }
API int cublasGemmEx(size_t* handle) { return multiply("cublasGemmEx", *handle); }
API int cublasSgemm_v2(size_t* handle) { return multiply("cublasSgemm", *handle); }
API int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                       size_t workspace) {
  return multiply("cublasLtMatmul", workspace);
}
