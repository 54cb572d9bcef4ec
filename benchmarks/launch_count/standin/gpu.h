// The GPU that the stand-ins pose as: what it says of itself, and what it cannot load or launch.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

namespace standin {

struct Gpu {
  const char* name;
  int multiprocessors, threads, blocks, shared_kb;  // The last three are of one multiprocessor.
  int l2_mb, memory_gb, clock_mhz, memory_mhz, bus_bits;
};

// 90 for sm_90. standins.py sets the variable.
inline int capability() {
  static const int value = atoi(getenv("LAUNCH_COUNT_CAPABILITY"));
  return value;
}

// From the data sheets, and the table of compute capabilities in CUDA's programming guide.
inline const Gpu& gpu() {
  static const std::map<int, Gpu> gpus = {
      {75, {"Tesla T4 (stand-in)", 40, 1024, 16, 64, 4, 16, 1590, 5001, 256}},
      {80, {"NVIDIA A100 (stand-in)", 108, 2048, 32, 164, 40, 80, 1410, 1593, 5120}},
      {89, {"NVIDIA L40S (stand-in)", 142, 1536, 24, 100, 96, 48, 2520, 9001, 384}},
      {90, {"NVIDIA H100 (stand-in)", 132, 2048, 32, 228, 50, 80, 1980, 2619, 5120}},
      {120, {"NVIDIA RTX PRO 6000 (stand-in)", 188, 1536, 24, 100, 128, 96, 2617, 14001, 512}},
  };
  return gpus.at(capability());
}

inline size_t device_bytes() { return size_t(gpu().memory_gb) << 30; }

inline int device_attribute(int attribute) {  // The runtime and the driver number these alike.
  const int reserved = capability() >= 80 ? 1024 : 0;
  static const std::map<int, int> values = {
      {cudaDevAttrComputeCapabilityMajor, capability() / 10},
      {cudaDevAttrComputeCapabilityMinor, capability() % 10},
      {cudaDevAttrMultiProcessorCount, gpu().multiprocessors},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, gpu().threads},
      {cudaDevAttrMaxBlocksPerMultiprocessor, gpu().blocks},
      {cudaDevAttrMaxBlockDimX, 1024},
      {cudaDevAttrMaxBlockDimY, 1024},
      {cudaDevAttrMaxBlockDimZ, 64},
      {cudaDevAttrMaxGridDimX, 2147483647},
      {cudaDevAttrMaxGridDimY, 65535},
      {cudaDevAttrMaxGridDimZ, 65535},
      {cudaDevAttrMaxRegistersPerBlock, 65536},
      {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
      {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, (gpu().shared_kb << 10) - reserved},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, gpu().shared_kb << 10},
      {cudaDevAttrReservedSharedMemoryPerBlock, reserved},
      {cudaDevAttrTotalConstantMemory, 65536},
      {cudaDevAttrL2CacheSize, gpu().l2_mb << 20},
      {cudaDevAttrClockRate, gpu().clock_mhz * 1000},
      {cudaDevAttrMemoryClockRate, gpu().memory_mhz * 1000},
      {cudaDevAttrGlobalMemoryBusWidth, gpu().bus_bits},
      {cudaDevAttrConcurrentKernels, 1},
      {cudaDevAttrUnifiedAddressing, 1},
      {cudaDevAttrCooperativeLaunch, 1},
      {cudaDevAttrClusterLaunch, capability() >= 90},
  };
  auto found = values.find(attribute);
  return found == values.end() ? 0 : found->second;
}

// Whether each extent is from 1 to its limit. The limits are three attributes in a row.
inline bool within(dim3 extents, int first_limit) {
  for (unsigned extent : {extents.x, extents.y, extents.z}) {
    if (extent == 0 || extent > unsigned(device_attribute(first_limit++))) return false;
  }
  return true;
}

// Why the GPU refuses a launch, or null. `shared_limit` is what the kernel has asked for.
inline const char* launch_fault(dim3 grid, dim3 block, size_t shared_bytes, size_t shared_limit) {
  if (!within(grid, cudaDevAttrMaxGridDimX)) return "an illegal grid";
  const unsigned most_threads = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  if (!within(block, cudaDevAttrMaxBlockDimX) || block.x * block.y * block.z > most_threads) {
    return "an illegal block";
  }
  return shared_bytes > shared_limit ? "too much shared memory" : nullptr;
}

inline bool is_cubin(const void* image) { return !memcmp(image, ELFMAG, SELFMAG); }

// A cubin runs on later minor versions of its own major version.
inline bool loads_cubin(const void* image) {
  Elf64_Ehdr header;
  memcpy(&header, image, sizeof header);
  // Version 8 of CUDA's ELF moved the capability up by a byte.
  const int target = header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff;
  return target / 10 == capability() / 10 && target <= capability();
}

// PTX compiles for any later GPU, unless its target is of one family (sm_120f) or one GPU (sm_90a).
inline bool loads_ptx(const char* text) {
  const char* line = strstr(text, ".target");
  int target;
  char suffix;
  if (!line || sscanf(line, ".target sm_%d%c", &target, &suffix) != 2) return false;
  if (suffix == 'a') return target == capability();
  return target <= capability() && (suffix != 'f' || target / 10 == capability() / 10);
}

}  // namespace standin
