// A store for the tools whose ranks meet without torch.
#pragma once

#include <filesystem>
#include <fstream>

#include "base/numbers.h"
#include "comm/store.h"

namespace meshccl {

class FolderStore final : public Store {
 public:
  explicit FolderStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void set(const std::string& key, const std::string& value) override {
    const std::filesystem::path partial = path_of(key + ".partial");
    std::ofstream(partial) << value;
    std::filesystem::rename(partial, path_of(key));
  }

  std::optional<std::string> try_get(const std::string& key) override {
    std::ifstream file(path_of(key));
    if (!file) return std::nullopt;
    return std::string(std::istreambuf_iterator<char>(file), {});
  }

  std::string host() const override { return ""; }

 private:
  std::filesystem::path path_of(const std::string& key) const {
    return folder_ / std::to_string(mix(0, key));
  }

  std::filesystem::path folder_;
};

}  // namespace meshccl
