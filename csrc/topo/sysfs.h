// Reading the kernel's small text files. One that is missing or makes no sense reads as empty.
#pragma once

#include <charconv>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace meshccl::sysfs {

using Path = std::filesystem::path;

// Only if the whole text is a number that fits.
template <class Integer>
std::optional<Integer> parse(std::string_view text, int base = 10) {
  Integer value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

// The 2.5 of "2.5 GT/s", or 0.
double leading_number(std::string_view text);

std::string read(const Path& file);                 // trimmed
std::optional<int> read_integer(const Path& file);  // hexadecimal after 0x
std::vector<int> read_cpus(const Path& file);       // of a list like 0-3,8, in order

std::vector<std::string> names_in(const Path& folder);  // in order

// 0 and 2, in a folder that has node0 and node2.
std::vector<int> numbers_in(const Path& folder, std::string_view prefix);

// With every link followed; empty if there is no such file.
Path resolve(const Path& path);

}  // namespace meshccl::sysfs
