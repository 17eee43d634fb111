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

using at::impl::ThreadLocalPythonObjects;

std::shared_ptr<c10::SafePyObject> forced_state() {
  if (!ThreadLocalPythonObjects::contains(kForcedKey)) return nullptr;
  return ThreadLocalPythonObjects::get(kForcedKey);
}

thread_local bool handling_interrupt = false;

}  // namespace

void check_interrupt() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() == 0) return;
  PyErr_SetInterrupt();  // asking has cleared it
  handling_interrupt = true;
  const bool has_raised = PyErr_CheckSignals() != 0;
  handling_interrupt = false;
  if (has_raised) throw Interrupt(std::make_exception_ptr(pybind11::error_already_set()));
}

bool is_handling_interrupt() {
  return handling_interrupt;
}

void without_gil(const std::function<void()>& action) {
  std::optional<pybind11::gil_scoped_release> release;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) release.emplace();
  action();
}

const Spec* forced_algorithm() {
  const auto* forced = static_cast<const Forced*>(forced_state().get());
  return forced != nullptr ? forced->spec.get() : nullptr;
}

void set_forced_algorithm(std::shared_ptr<const Spec> spec) {
  ThreadLocalPythonObjects::set(kForcedKey,
                                spec ? std::make_shared<Forced>(std::move(spec)) : nullptr);
}

CarriedAlgorithm::CarriedAlgorithm() : forced_(forced_state()) {}

void CarriedAlgorithm::run_under(const std::function<void()>& action) const {
  ThreadLocalPythonObjects::set(kForcedKey, forced_);
  action();
  ThreadLocalPythonObjects::set(kForcedKey, nullptr);
}

}  // namespace meshccl
