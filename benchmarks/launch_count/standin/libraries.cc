// cuBLAS and cuDNN.

#include "state.h"

using namespace standin;

namespace {

constexpr int kCudnnVersion = 92400;

// A cuDNN backend descriptor. It keeps the operations it stands for, such as "conv+add", and the
// geometry of a convolution among them.
struct Descriptor {
  std::string operations;
  std::map<int, std::string> settings;  // By attribute.

  std::string described() const {
    std::string text;
    for (const auto& [attribute, value] : settings) {
      text += (text.empty() ? "" : " ") + std::to_string(attribute) + "=" + value;
    }
    return text;
  }

  void append(const std::string& more) {
    operations += (operations.empty() || more.empty() ? "" : "+") + more;
  }
};

// Values from the cuDNN 9 API, whose headers are not needed to build this file.
enum {
  kConvForward = 10,
  kConvBackwardData = 12,
  kMatmul = 19,
  kAttention = 41,
  kAttrPointwiseMode = 0,
  kAttrHeuristicResults = 202,
  kAttrConfigEngine = 300,
  kAttrEngineCount = 802,
  kTypeInt64 = 3,
  kTypeFloat = 4,
  kTypeDescriptor = 15,
  kTypeInt32 = 23,
  kPointwiseAdd = 0,
  kPointwiseRelu = 100,
};

// Of a convolution, its operation, and its tensors but for their numbers.
bool is_geometry(int attribute) {
  return (attribute >= 100 && attribute <= 106) || (attribute >= 700 && attribute <= 711) ||
         (attribute >= 900 && attribute <= 903);
}

std::string spelled(int type, int64_t count, const void* values) {
  if (type == kTypeDescriptor) return "(" + (*static_cast<Descriptor* const*>(values))->described() + ")";
  if (type == kTypeFloat) return std::to_string(*static_cast<const float*>(values));
  if (type != kTypeInt64) return std::to_string(*static_cast<const int*>(values));
  std::string text;
  for (int64_t i = 0; i < count; ++i) {
    text += (i ? "," : "") + std::to_string(static_cast<const int64_t*>(values)[i]);
  }
  return text;
}

}  // namespace

extern "C" {

// ---- cuBLAS ----

int cublasSetStream_v2(void* handle, void* stream) {
  Lock lock;
  state().handle_streams[handle] = stream;
  return 0;
}

int cublasGetMathMode(void*, int* mode) { return answer(mode, 0); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                   void* results, int* count) {
  memset(results, 0, 96);  // One cublasLtMatmulHeuristicResult_t: success, no workspace.
  return answer(count, 1);
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void*, size_t, void* stream) {
  return record(__func__, stream);
}

int cublasLtMatrixTransform(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                            void* stream) {
  return record(__func__, stream);
}

// ---- cuDNN: every operation is supported, and none needs a workspace ----

size_t cudnnGetVersion() { return kCudnnVersion; }
const char* cudnnGetErrorString(int) { return "stand-in error"; }
void cudnnGetLastErrorString(char* text, size_t length) { snprintf(text, length, "%s", ""); }
int cudnnSetStream(void* handle, void* stream) { return cublasSetStream_v2(handle, stream); }
int cudnnGetReductionIndicesSize(void*, void*, void*, void*, size_t* n) { return answer(n, 0); }
int cudnnGetReductionWorkspaceSize(void*, void*, void*, void*, size_t* n) { return answer(n, 0); }

int cudnnGetStream(void* handle, void** stream) {
  Lock lock;
  return answer(stream, state().handle_streams[handle]);
}

// Recurrent layers would need real weight layouts. Refuse, rather than hand out wild pointers.
int cudnnGetRNNWeightParams() { return 3000; }  // CUDNN_STATUS_NOT_SUPPORTED

int cudnnBackendCreateDescriptor(int type, Descriptor** out) {
  return answer(out, new Descriptor{type == kConvForward        ? "conv"
                                    : type == kConvBackwardData ? "conv_transpose"
                                    : type == kMatmul           ? "matmul"
                                    : type == kAttention        ? "attention"
                                                                : "",
                                    {}});
}

int cudnnBackendDestroyDescriptor(Descriptor* descriptor) {
  delete descriptor;
  return 0;
}

int cudnnBackendSetAttribute(Descriptor* descriptor, int attribute, int type, int64_t count,
                             const void* values) {
  if (is_geometry(attribute)) {
    descriptor->settings[attribute] = spelled(type, count, values);
  } else if (attribute == kAttrPointwiseMode) {
    int mode = *static_cast<const int*>(values);
    descriptor->append(mode == kPointwiseAdd    ? "add"
                       : mode == kPointwiseRelu ? "relu"
                                                : "pointwise");
  } else if (type == kTypeDescriptor) {
    for (int64_t i = 0; i < count; ++i) {
      if (auto* part = static_cast<Descriptor* const*>(values)[i]) {
        descriptor->append(part->operations);
        if (part->operations.rfind("conv", 0) == 0) descriptor->settings = part->settings;
      }
    }
  }
  return 0;
}

// Each graph has one engine, with no knobs and no notes.
int cudnnBackendGetAttribute(Descriptor* descriptor, int attribute, int type, int64_t capacity,
                             int64_t* count, void* values) {
  bool wanted = values && capacity > 0;
  if (attribute == kAttrHeuristicResults || attribute == kAttrConfigEngine) {
    if (wanted) **static_cast<Descriptor**>(values) = *descriptor;
  } else if (type == kTypeInt64) {
    if (wanted) *static_cast<int64_t*>(values) = attribute == kAttrEngineCount;
  } else if (type == kTypeInt32) {
    if (wanted) *static_cast<int32_t*>(values) = 0;
  } else {
    return answer(count, 0);
  }
  return answer(count, 1);
}

int cudnnBackendExecute(void* handle, Descriptor* plan, Descriptor*) {
  Lock lock;
  const std::string geometry = plan->settings.empty() ? "" : " " + plan->described();
  return record(__func__, state().handle_streams[handle], plan->operations + geometry);
}

}  // extern "C"
