// One rank of an all-reduce over two lanes, for test_lanes.py. Prints how many sums are wrong.
//
//   lanes_tool RANK RANKS FOLDER [gpu]
#include <iostream>

#include "../gpu/use_doubles.h"
#include "comm/communicator.h"
#include "device_memory.h"
#include "folder_store.h"
#include "streams.h"
#include "two_rings.h"

using namespace meshccl;

namespace {

size_t count_wrong(Communicator& communicator, const GroupOptions& group, int count, bool on_gpu) {
  std::vector<int32_t> values = sequence(group.rank, group.rank + count);
  const size_t bytes = values.size() * sizeof(int32_t);
  void* data = on_gpu ? emulator::map(values.data(), bytes) : values.data();
  const Operand vector{{static_cast<std::byte*>(data), bytes}};
  const Call call{.collective = Collective::all_reduce,
                  .input = vector,
                  .output = vector,
                  .reduction = {DType::int32},
                  .timeout = group.timeout};
  static const Plan plan = make_plan(two_rings(call.collective, group.rank, group.ranks),
                                     {call.collective, group.ranks});
  Job job{call, &plan, sign(call, on_gpu ? Device::cuda : Device::cpu, group.ranks, "two rings")};
  if (on_gpu) {
    Job placed{call};
    communicator.prepare_on_gpu({&placed, 1}, nullptr, {0, nullptr}).run({&job, 1}, nullptr);
    CUstream_st::synchronize_all();
    emulator::unmap(data);
  } else {
    communicator.run({&job, 1});
  }

  size_t wrong = 0;
  for (int i = 0; i < count; ++i) {
    wrong += values[i] != i * group.ranks + group.ranks * (group.ranks - 1) / 2 ? 1 : 0;
  }
  return wrong;
}

}  // namespace

int main(int count, char** arguments) try {
  const bool on_gpu = count > 4;
  if (on_gpu) use_doubles();
  FolderStore store(arguments[3]);
  const GroupOptions group{std::stoi(arguments[1]), std::stoi(arguments[2]), Milliseconds(60000),
                           Settings::from_environment()};
  Communicator communicator(store, group);
  size_t wrong = 0;
  for (const int elements : {1, 1000, 2'000'003})
    wrong += count_wrong(communicator, group, elements, on_gpu);
  std::cout << wrong << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
