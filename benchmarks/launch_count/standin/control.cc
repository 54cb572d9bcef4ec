// What the launch counter itself calls, and what the generated stubs call.

#include "state.h"

using namespace standin;

extern "C" {

// Returns the log so far, and starts a new one.
const char* standin_take_log() {
  Lock lock;
  static std::string taken;
  taken = std::move(state().log);
  state().log.clear();
  return taken.c_str();
}

// Logs a call. If its first argument is a cuBLAS or cuDNN handle, that gives the stream.
int standin_stub(const char* function, void* first) {
  Lock lock;
  auto found = state().handle_streams.find(first);
  return record(function, found == state().handle_streams.end() ? nullptr : found->second);
}

// The same for a call that returns a new handle through its first argument.
int standin_create(const char* function, void* first) {
  answer(static_cast<void**>(first), new_handle());
  return record(function);
}

// From now on the emulator at `path` runs driver launches. Call it before any allocation.
bool standin_attach_emulator(const char* path) { return emulator.attach(path); }

void standin_pause_emulator(bool paused) { emulator.paused = paused; }

}  // extern "C"
