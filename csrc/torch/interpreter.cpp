#include "torch/interpreter.h"

#include <ATen/ThreadLocalPythonObjects.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/PyInterpreter.h>
#include <unistd.h>

#include "base/error.h"

namespace meshccl {
namespace {

constexpr const char* kForcedKey = "meshccl";

// The state only takes Python objects, so the spec rides along with None.
struct Forced : c10::SafePyObject {
  explicit Forced(std::shared_ptr<const Spec> forced)
      : SafePyObject(pybind11::none().release().ptr(), getPyInterpreter()),
        spec(std::move(forced)) {}

  std::shared_ptr<const Spec> spec;
};

}  // namespace

void check_interrupt() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) {
    throw Interrupt{std::make_exception_ptr(pybind11::error_already_set())};
  }
}

void without_gil(const std::function<void()>& action) {
  std::optional<pybind11::gil_scoped_release> release;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) release.emplace();
  action();
}

const Spec* forced_algorithm() {
  using at::impl::ThreadLocalPythonObjects;
  if (!ThreadLocalPythonObjects::contains(kForcedKey)) return nullptr;
  const auto* forced = static_cast<const Forced*>(ThreadLocalPythonObjects::get(kForcedKey).get());
  return forced != nullptr ? forced->spec.get() : nullptr;
}

void set_forced_algorithm(std::shared_ptr<const Spec> spec) {
  at::impl::ThreadLocalPythonObjects::set(
      kForcedKey, spec ? std::make_shared<Forced>(std::move(spec)) : nullptr);
}

}  // namespace meshccl
