#include "topo/sysfs.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/numbers.h"
#include "base/text.h"

namespace meshccl::sysfs {
namespace {

constexpr size_t kLongestFile = 4 * kMiB;  // mountinfo is long on a host of many containers
constexpr int kMostCpus = 1 << 16;

}  // namespace

double leading_number(std::string_view text) {
  text = trim(text);
  double value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value, std::chars_format::fixed);
  return value > 0 && value < 1e9 ? value : 0;
}

std::string read(const Path& file) {
  const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return {};
  std::string text;
  std::array<char, 4 * kKiB> chunk{};
  while (text.size() < kLongestFile) {
    const ssize_t length = ::read(descriptor, chunk.data(), chunk.size());
    if (length <= 0) break;
    text.append(chunk.data(), length);
  }
  close(descriptor);
  return std::string(trim(text));
}

std::optional<int> read_integer(const Path& file) {
  const std::string text = read(file);
  return text.starts_with("0x") ? parse<int>(text.substr(2), 16) : parse<int>(text);
}

std::vector<int> read_cpus(const Path& file) {
  const std::string text = read(file);
  std::vector<int> cpus;
  for (const std::string_view range : split(text, ',')) {
    const std::vector<std::string_view> ends = split(range, '-');
    const std::optional<int> first = parse<int>(ends.front());
    const std::optional<int> last = parse<int>(ends.back());
    if (!first || !last || ends.size() > 2 || *first > *last || *last >= kMostCpus) return {};
    if (!cpus.empty() && *first <= cpus.back()) return {};
    for (int cpu = *first; cpu <= *last; ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<std::string> names_in(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  std::filesystem::directory_iterator entry(folder, error);
  for (; !error && entry != end(entry); entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

std::vector<int> numbers_in(const Path& folder, std::string_view prefix) {
  std::vector<int> numbers;
  for (const std::string& name : names_in(folder)) {
    if (!name.starts_with(prefix)) continue;
    if (const auto number = parse<uint16_t>(name.substr(prefix.size()))) numbers.push_back(*number);
  }
  std::ranges::sort(numbers);
  return numbers;
}

Path resolve(const Path& path) {
  std::error_code error;
  return std::filesystem::canonical(path, error);
}

}  // namespace meshccl::sysfs
