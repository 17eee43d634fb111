// Mistakes made on purpose, to show that the sanitizers would report their like in the core.
#pragma once

#include <string_view>

namespace meshccl {

void commit_flaw(std::string_view name);

}  // namespace meshccl
