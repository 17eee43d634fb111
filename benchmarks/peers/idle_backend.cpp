// A backend whose all-reduce does nothing. Its time is what torch.distributed itself takes.
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace {

class IdleBackend final : public c10d::Backend {
 public:
  IdleBackend(int rank, int ranks) : c10d::Backend(rank, ranks) {}

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& /*tensors*/,
                                           const c10d::AllreduceOptions& /*options*/) override {
    return nullptr;
  }
};

}  // namespace

PYBIND11_MODULE(idle_backend, module) {
  py::class_<IdleBackend, c10d::Backend, c10::intrusive_ptr<IdleBackend>>(module, "IdleBackend")
      .def(py::init<int, int>());
}
