#pragma once

#include <pybind11/pybind11.h>

namespace meshccl {

// What `algorithms` and `explain` need. None of it takes a group.
void bind_planning(pybind11::module_& module);

}  // namespace meshccl
