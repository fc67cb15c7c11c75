// Exposes each SIMD level that this processor can run as a submodule of kernels.
#include <pybind11/pybind11.h>

#include <future>
#include <string_view>
#include <thread>
#include <tuple>
#include <type_traits>

#include "types.h"

namespace py = pybind11;

namespace cdt {
namespace portable {
#include "kernels.inc"
}
namespace avx2 {
#include "kernels.inc"
}
namespace avx512 {
#include "kernels.inc"
}

namespace {

// Python passes a pointer as an address, and a struct as a tuple of its fields.
template <class T>
struct Argument {
  using Passed = std::conditional_t<std::is_pointer_v<T>, std::uintptr_t, T>;
  static T from(Passed value) { return (T)value; }
};

template <class Struct, class... Fields>
struct StructArgument {
  using Passed = std::tuple<typename Argument<Fields>::Passed...>;
  static Struct from(const Passed& fields) {
    return std::apply([](auto... x) { return Struct{Argument<Fields>::from(x)...}; }, fields);
  }
};

using In = const float*;
template <>
struct Argument<Dropout> : StructArgument<Dropout, const int64_t*, uint32_t, int32_t, float> {};
template <>
struct Argument<Weight> : StructArgument<Weight, In, float*, int64_t> {};
template <>
struct Argument<Library>
    : StructArgument<Library, Library::Microkernel, Library::Microkernel, void (*)(bool),
                     decltype(Library::sgemm), int (*)(int)> {};
template <>
struct Argument<Matrix> : StructArgument<Matrix, In, int64_t, bool> {};
template <>
struct Argument<Batch>
    : StructArgument<Batch, In, In, In, In, const int32_t*, const int32_t*, int, int, int, int> {};
template <>
struct Argument<Attention>
    : StructArgument<Attention, float*, int64_t, float*, int64_t, float*, int, int, int, int, int, int> {};
// Bytes that hold the blocks' fields: a tuple for each weight would slow acting down.
template <class Struct>
struct BytesArgument {
  using Passed = std::string_view;
  static const Struct* from(Passed bytes) { return reinterpret_cast<const Struct*>(bytes.data()); }
};
template <>
struct Argument<const Block*> : BytesArgument<Block> {};
template <>
struct Argument<const Residual*> : BytesArgument<Residual> {};
template <>
struct Argument<const Choice*> : BytesArgument<Choice> {};
template <>
struct Argument<Choices> : StructArgument<Choices, const Choice*, int> {};
template <>
struct Argument<Perceptron>
    : StructArgument<Perceptron, Library, bool, const Residual*, int, int, int, int, int> {};
template <>
struct Argument<Use> {
  using Passed = int;
  static Use from(int value) { return Use(value); }
};
template <>
struct Argument<Trunk> : StructArgument<Trunk, Library, bool, Use, Weight, Weight, Weight,
                                        const Block*, Weight, int, int, int, int, int> {};
template <>
struct Argument<Pass> : StructArgument<Pass, Batch, In, In, int, int, int, Dropout> {};

template <class Result, class... Args>
void bind(py::module_& level, const char* name, Result (*kernel)(Args...)) {
  level.def(
      name,
      [kernel](typename Argument<Args>::Passed... args) { return kernel(Argument<Args>::from(args)...); },
      py::call_guard<py::gil_scoped_release>());
}

// OpenMP's threads spin for milliseconds after their work, on cores that `function` may need.
py::object with_threads_asleep(const py::function& function) {
  py::object result;
  void* failure = nullptr;
  std::promise<void> finish;
  const std::shared_future<void> finished = finish.get_future();
  const auto caller = std::this_thread::get_id();
#pragma omp parallel
  if (std::this_thread::get_id() == caller) {
    try {
      result = function();
    } catch (const std::exception&) {
      keep_exception(&failure);
    }
    finish.set_value();
  } else {
    finished.wait();
  }
  if (failure) throw_kept(failure);
  return result;
}

// oneDNN may be held below what the processor has, and tells only by refusing a product.
bool takes_bf16(Argument<Library>::Passed fields) {
  const Library library = Argument<Library>::from(fields);
  const uint16_t zeros[32] = {};
  float result[16];
  try {
    if (!kHasBf16) return false;
    library.bf16(1, 16, 2, 2, 16, 16, false, zeros, zeros, result, true);
    library.release_tiles(true);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

#define CDT_BIND(LEVEL, NAME) bind(level, #NAME, &LEVEL::NAME)
#define CDT_BIND_PAIR(LEVEL, OP) CDT_BIND(LEVEL, OP##_forward), CDT_BIND(LEVEL, OP##_backward)
#define CDT_BIND_LEVEL(LEVEL)                                                                  \
  {                                                                                            \
    py::module_ level = module.def_submodule(#LEVEL);                                          \
    CDT_BIND_PAIR(LEVEL, embed), CDT_BIND_PAIR(LEVEL, attention), CDT_BIND_PAIR(LEVEL, relu);  \
    CDT_BIND_PAIR(LEVEL, add_norm), CDT_BIND_PAIR(LEVEL, action), CDT_BIND_PAIR(LEVEL, reward); \
    CDT_BIND(LEVEL, time_backward), CDT_BIND(LEVEL, adamw), CDT_BIND(LEVEL, update_alpha);     \
    CDT_BIND(LEVEL, add_up), CDT_BIND(LEVEL, count_step);                                      \
    CDT_BIND(LEVEL, matmul), CDT_BIND(LEVEL, lanes), CDT_BIND_PAIR(LEVEL, trunk);              \
    CDT_BIND(LEVEL, packed_size), CDT_BIND(LEVEL, saved_size), CDT_BIND(LEVEL, sums_size);     \
    CDT_BIND(LEVEL, pack_trunk), CDT_BIND(LEVEL, unpack_gradients);                            \
    CDT_BIND(LEVEL, saved_hidden), CDT_BIND_PAIR(LEVEL, perceptron);                           \
    levels[#LEVEL] = level;                                                                    \
  }

void bind_cpu_kernels(py::module_& module) {
  py::dict levels;  // slowest first
  CDT_BIND_LEVEL(portable)
#if defined(CDT_EMULATE_LEVELS)
  CDT_BIND_LEVEL(avx2)
  CDT_BIND_LEVEL(avx512)
#elif defined(CDT_X86)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) CDT_BIND_LEVEL(avx2)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) CDT_BIND_LEVEL(avx512)
#endif
  module.attr("SIMD_LEVELS") = levels;
  module.def("takes_bf16", &takes_bf16);
  module.def("with_threads_asleep", &with_threads_asleep);
}

}  // namespace cdt
