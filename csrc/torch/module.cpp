// meshccl._C. It is private: python/meshccl wraps it, and _C.pyi there types it.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "schedule/cost.h"
#include "schedule/messages.h"
#include "torch/backend.h"
#include "torch/interpreter.h"
#include "torch/machines.h"

namespace meshccl {
namespace {

using ReleaseGil = py::call_guard<py::gil_scoped_release>;

Device device_for(bool on_gpu) {
  return on_gpu ? Device::cuda : Device::cpu;
}

std::vector<std::string> algorithm_names(std::string_view collective, int ranks, bool on_gpu) {
  std::vector<std::string> names;
  for (const Spec& spec : all_algorithms(collective_named(collective), ranks, device_for(on_gpu))) {
    names.push_back(spec.text());
  }
  return names;
}

std::pair<std::string, double> choose_and_price(std::string_view collective, int ranks, int root,
                                                size_t bytes, bool on_gpu,
                                                const std::optional<std::string>& algorithm) {
  const Problem problem{collective_named(collective), ranks, root};
  check(problem);
  const std::vector<int> one_host(ranks);
  const Topology topology =
      on_gpu ? gpu_topology(Fabric::peer_memory, one_host) : cpu_topology(one_host);
  const auto cheapest = [&] {
    const PriceList prices(problem.collective, topology);
    return prices.specs()[prices.cheapest(bytes)];
  };
  const Spec spec =
      algorithm ? fit(parse_algorithm(*algorithm), problem.collective, ranks) : cheapest();
  require(runs_on(spec, device_for(on_gpu)), spec.text(),
          " serves CUDA tensors alone; pass device=\"cuda\"");
  return {spec.text(), price(spec, problem, topology).seconds(bytes)};
}

auto messages(std::string_view collective, int ranks, int root, size_t bytes,
              std::string_view algorithm) {
  const Problem problem{collective_named(collective), ranks, root};
  std::vector<std::vector<std::tuple<int, int, size_t>>> rounds;
  for (const auto& round : list_messages(parse_algorithm(algorithm), problem, bytes)) {
    auto& listed = rounds.emplace_back();
    for (const auto& [source, target, length] : round) listed.emplace_back(source, target, length);
  }
  return rounds;
}

auto recent_calls(const Backend& backend) {
  const std::shared_ptr<Communicator> communicator = backend.communicator();
  std::vector<std::tuple<std::string, size_t, std::string>> calls;
  for (const Signature& call : communicator->history().recent()) {
    calls.emplace_back(name_of(call.collective), call.bytes, call.algorithm);
  }
  return calls;
}

std::optional<std::string_view> cuda_path(const Backend& backend) {
  const std::optional<cuda::Path> path = backend.communicator()->gpu_path();
  return path ? std::optional(name_of(*path)) : std::nullopt;
}

// Returns the spec that was forced before.
std::optional<std::string> force(const std::optional<std::string>& algorithm) {
  const Spec* before = forced_algorithm();
  auto text = before != nullptr ? std::optional(before->text()) : std::nullopt;
  set_forced_algorithm(algorithm ? std::make_shared<Spec>(parse_algorithm(*algorithm)) : nullptr);
  return text;
}

void bind_options(py::module_& module) {
  py::class_<Backend::OwnOptions, Backend::Options, c10::intrusive_ptr<Backend::OwnOptions>>(
      module, "Options")
      .def(py::init([](bool is_high_priority, int max_blocks) {
        return c10::make_intrusive<Backend::OwnOptions>(GpuOptions{is_high_priority, max_blocks});
      }))
      .def_property_readonly(
          "is_high_priority_stream",
          [](const Backend::OwnOptions& options) { return options.gpu.is_high_priority; })
      .def_property_readonly("max_sms",
                             [](const Backend::OwnOptions& options) {
                               return options.gpu.max_blocks > 0
                                          ? std::optional(options.gpu.max_blocks)
                                          : std::nullopt;
                             })
      .def("__deepcopy__", [](const Backend::OwnOptions& options, const py::dict& /*memo*/) {
        return c10::make_intrusive<Backend::OwnOptions>(options);
      });
}

void bind_backend(py::module_& module) {
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def(py::init([](Backend::StorePtr store, int rank, int ranks, Milliseconds timeout,
                       const Backend::OwnOptions& options) {
        const py::gil_scoped_release release;
        return c10::make_intrusive<Backend>(std::move(store), rank, ranks, timeout, options.gpu);
      }))
      .def("history", recent_calls, ReleaseGil())
      .def("cuda_path", cuda_path, ReleaseGil())
      .def_property_readonly("options", &Backend::getBackendOptions)
      // new_group calls this on the ranks that it leaves out.
      .def("perform_nocolor_split", [](const Backend&, const py::object& /*device*/) {});
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::module_::import("torch.distributed");  // which binds the base classes
  bind_options(module);
  bind_backend(module);
  bind_machines(module);
  module.def("close_all_groups", &Group::close_all);

  module.def("algorithms", algorithm_names, ReleaseGil());
  module.def("check_algorithm", [](std::string_view text) { parse_algorithm(text); });
  module.def("choose_and_price", choose_and_price, ReleaseGil());
  module.def("messages", messages, ReleaseGil());
  module.def("force", force);

  module.def("set_kernel_finder", cuda::set_kernel_finder);
  module.def("substitute_library", substitute_library);
  module.def("use_emulated_gpu", [] { gpu_device_type() = c10::kPrivateUse1; });
}

}  // namespace meshccl
