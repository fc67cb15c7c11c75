// The module takes addresses, not tensors, so it builds without PyTorch and outlives its upgrades.
// Its Python callers own the memory and answer for its layout.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "window.h"

namespace py = pybind11;
using namespace py::literals;

namespace cdt {
void bind_cpu_kernels(py::module_& module);
}

namespace {

using Address = std::uintptr_t;
using FieldArgs =
    std::tuple<Address, Address, Address, Address, int, float, int, int, int, Address, Address>;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

cdt::Sampler make_sampler(const std::array<FieldArgs, cdt::kFields>& fields, Address cumulative,
                          Address table, int64_t episodes, Address first_steps, Address lengths,
                          int windows, int context) {
  cdt::Sampler sampler{
      {}, at<int64_t>(cumulative), at<cdt::Episode>(table), episodes, at<int32_t>(first_steps),
      at<int32_t>(lengths), windows, context};
  for (int f = 0; f < cdt::kFields; ++f) {
    const auto [source, batch, shift, scale, dim, limit, width, amounts, terms, columns, values] =
        fields[f];
    sampler.fields[f] = {at<float>(source), at<float>(batch), at<float>(shift), at<float>(scale),
                         dim, limit, width, amounts, terms, at<int64_t>(columns), at<float>(values)};
  }
  return sampler;
}

// In double, and afresh for each episode, so that rounding does not build up over a long file.
void fill_returns_to_go(py::array_t<float> rewards, py::array_t<int64_t> episode_starts,
                        py::array_t<float> out) {
  const auto reward = rewards.unchecked<1>();
  const auto start = episode_starts.unchecked<1>();
  auto result = out.mutable_unchecked<1>();
  for (py::ssize_t episode = 0; episode + 1 < start.size(); ++episode) {
    double sum = 0;
    for (int64_t row = start(episode + 1) - 1; row >= start(episode); --row) {
      sum += reward(row);
      result(row) = float(sum);
    }
  }
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<cdt::Sampler> sampler(module, "Sampler");
  sampler.def(py::init(&make_sampler));
  sampler.def("on_host", &cdt::sample_on_host, ReleaseGil());
#ifdef CDT_CUDA
  sampler.def("on_device", [](const cdt::Sampler& self, Address clock, int device, Address stream) {
    cdt::sample_on_device(self, at<int64_t>(clock), device, at<void>(stream));
  });
#endif
  module.attr("HAS_CUDA") = py::hasattr(sampler, "on_device");

  // Without noconvert, an array of another type would be copied, and the result lost.
  module.def("fill_returns_to_go", &fill_returns_to_go, "rewards"_a.noconvert(),
             "episode_starts"_a.noconvert(), "out"_a.noconvert());

  cdt::bind_cpu_kernels(module);
}
