// What the kernels need of the standard library, which they cannot use themselves: see simd.h.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "types.h"

namespace cdt {

#ifdef CDT_X86
const bool kHasBf16 = (__builtin_cpu_init(), __builtin_cpu_supports("avx512bf16"));
#else
const bool kHasBf16 = false;
#endif

void* thread_buffer(int number, int64_t bytes) {
  struct Buffer {
    std::unique_ptr<void, decltype(&free)> memory{nullptr, free};
    int64_t bytes = -1;
  };
  thread_local std::vector<Buffer> buffers;
  if (size_t(number) >= buffers.size()) buffers.resize(number + 1);
  Buffer& buffer = buffers[number];
#ifdef __SANITIZE_ADDRESS__
  buffer.bytes = -1;  // exact sizes, so that any overrun shows
#endif
  if (buffer.bytes < bytes) {
    bytes = std::max(bytes, 2 * buffer.bytes);  // or a window that fills would litter the heap
    buffer = {};
    void* memory;
    if (posix_memalign(&memory, 64, bytes)) throw std::bad_alloc();
    buffer.memory.reset(memory);
    buffer.bytes = bytes;
#ifdef __SANITIZE_ADDRESS__
    memset(memory, 0xFF, bytes);  // NaN, so that a read before a write shows too
#endif
  }
  return buffer.memory.get();
}

void keep_exception(void** kept) {
  static std::mutex turn;
  const std::lock_guard lock(turn);
  if (!*kept) *kept = new std::exception_ptr(std::current_exception());
}

void throw_kept(void* kept) {
  const std::unique_ptr<std::exception_ptr> exception(static_cast<std::exception_ptr*>(kept));
  std::rethrow_exception(*exception);
}

}  // namespace cdt
