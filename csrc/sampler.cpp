#include <algorithm>

#include "window.h"

namespace cdt {
namespace {

// A window lies anywhere in a store far larger than the cache, so the copy would mostly wait.
void prefetch(const Sampler& s, Window window) {
  for (const Field& field : s.fields) {
    const float* start = field.source + window.row * field.width;
    const int floats = std::min(window.length * field.width, 512);
    for (int i = 0; i < floats; i += 16) __builtin_prefetch(start + i);
    __builtin_prefetch(start + floats - 1);
  }
}

}  // namespace

void sample_on_host(const Sampler& s, int64_t seed, int64_t step) {
  constexpr int kAhead = 4;
  Window ring[kAhead];
  for (int index = 0; index < s.windows + kAhead; ++index) {
    Window& slot = ring[index % kAhead];
    if (index >= kAhead) copy_window(s, index - kAhead, slot, 0, 1);
    if (index < s.windows) {
      slot = choose_window(s, seed, step, index);
      prefetch(s, slot);
    }
  }
}

}  // namespace cdt
