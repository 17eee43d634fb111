#include "topo/nvlink_cycles.h"

#include <algorithm>
#include <functional>

#include "base/numbers.h"

namespace meshccl {
namespace {

constexpr int kSearchSteps = 50'000;
constexpr size_t kMostCyclesTried = 512;

// Calls `visit` with every path over links that continues `path`, until it returns false.
class PathWalk {
 public:
  PathWalk(const Matrix& links, std::function<bool(const Cycle&)> visit)
      : links_(links), visit_(std::move(visit)) {}

  bool from(Cycle& path) {  // NOLINT(misc-no-recursion): as deep as a host has GPUs
    if (--steps_ < 0 || !visit_(path)) return false;
    for (int next = 0; next < count_of(links_); ++next) {
      if (links_[path.back()][next] == 0 || std::ranges::count(path, next) > 0) continue;
      path.push_back(next);
      const bool goes_on = from(path);
      path.pop_back();
      if (!goes_on) return false;
    }
    return true;
  }

 private:
  const Matrix& links_;
  std::function<bool(const Cycle&)> visit_;
  int steps_ = kSearchSteps;
};

template <class Action>
void for_edges(const Cycle& cycle, Action action) {
  for (size_t i = 0; i < cycle.size(); ++i) action(cycle[i], cycle[(i + 1) % cycle.size()]);
}

std::vector<Cycle> all_cycles(const Matrix& links, const Matrix& distance) {
  std::vector<Cycle> cycles;
  Cycle start{0};
  PathWalk(links, [&](const Cycle& path) {
    if (path.size() == links.size() && links[path.back()][0] > 0) cycles.push_back(path);
    return cycles.size() < kMostCyclesTried;
  }).from(start);
  std::ranges::stable_sort(cycles, {}, [&](const Cycle& cycle) {
    int length = 0;
    for_edges(cycle, [&](int from, int to) { length += distance[from][to]; });
    return length;
  });
  return cycles;
}

// Finds the most cycles that fit in `room`, which counts how many may use each directed edge.
class Packing {
 public:
  Packing(const std::vector<Cycle>& cycles, Matrix room, int most)
      : cycles_(cycles), room_(std::move(room)), most_(most) {
    for (const std::vector<int>& of_gpu : room_) {
      most_ = std::min(most_, std::reduce(of_gpu.begin(), of_gpu.end()));
    }
    extend(0);
  }

  const std::vector<Cycle>& best() const { return best_; }

 private:
  void extend(size_t first) {  // NOLINT(misc-no-recursion): as deep as there are lanes
    if (chosen_.size() > best_.size()) best_ = chosen_;
    for (size_t i = first; i < cycles_.size() && count_of(best_) < most_ && --steps_ > 0; ++i) {
      bool fits = true;
      for_edges(cycles_[i], [&](int from, int to) { fits &= --room_[from][to] >= 0; });
      if (fits) {
        chosen_.push_back(cycles_[i]);
        extend(i);
        chosen_.pop_back();
      }
      for_edges(cycles_[i], [&](int from, int to) { ++room_[from][to]; });
    }
  }

  const std::vector<Cycle>& cycles_;
  Matrix room_;
  int most_;
  int steps_ = kSearchSteps;
  std::vector<Cycle> chosen_;
  std::vector<Cycle> best_;
};

}  // namespace

std::vector<Cycle> nvlink_cycles(const Matrix& links, const Matrix& distance, int most) {
  const std::vector<Cycle> cycles = all_cycles(links, distance);
  if (cycles.empty()) return {};

  // A cycle takes a whole bundle of links, or half of one: four GPUs that are all linked have room
  // for two cycles of the first kind, but six of the second.
  int bundle = 0;
  for (const std::vector<int>& of_gpu : links) {
    for (const int count : of_gpu) bundle = std::gcd(bundle, count);
  }
  const auto pack = [&](int shares) {
    Matrix room = links;
    for (std::vector<int>& of_gpu : room) {
      for (int& count : of_gpu) count = count / bundle * shares;
    }
    return Packing(cycles, room, most).best();
  };
  std::vector<Cycle> whole = pack(1);
  if (2 * count_of(whole) >= most) return whole;
  const std::vector<Cycle> halves = pack(2);
  return halves.size() > 2 * whole.size() ? halves : whole;
}

Cycle nvlink_path(const Matrix& links) {
  Matrix unused = links;
  Cycle order;
  while (order.size() < links.size()) {
    Cycle longest;
    PathWalk walk(unused, [&](const Cycle& path) {
      if (path.size() > longest.size()) longest = path;
      return order.size() + longest.size() < links.size();
    });
    for (int first = 0; first < count_of(links); ++first) {
      Cycle path{first};
      if (std::ranges::count(order, first) == 0) walk.from(path);
    }
    for (const int gpu : longest) {
      order.push_back(gpu);
      for (std::vector<int>& of_gpu : unused) of_gpu[gpu] = 0;
    }
  }
  return order;
}

}  // namespace meshccl
