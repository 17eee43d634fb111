// Chan's hybrids: the ranks as a mesh, with the algorithm for long vectors along each of the first
// k dimensions, and one for short vectors along the rest.
//
// With k at its default, all-gather costs Σ(dᵢ-1) α + (p-1)/p nβ. The first dimension carries the
// longest messages, so the mesh wins where that dimension has the fast links: within a host.
#include <algorithm>

#include "schedule/algorithms/algorithms.h"

namespace meshccl {
namespace {

using enum Collective;

bool has_rows(const Spec& spec) {
  return spec.has("rows");
}

bool has_socket_rows(const Spec& spec) {
  return spec.word("rows", {"hosts", "sockets"}) == "sockets";
}

// Rooted collectives have no other algorithm for short vectors.
bool uses_trees(const Spec& spec) {
  return spec.word("short", {"exchange", "tree"}) == "tree";
}

int long_dimensions(const Spec& spec) {
  return spec.number("k", Grid(spec).dimensions());
}

// The parts of one rank's schedule.
class Hybrid {
 public:
  Hybrid(const Spec& spec, const Role& role)
      : grid_(spec),
        k_(long_dimensions(spec)),
        uses_trees_(uses_trees(spec)),
        role_(role),
        blocks_(is_cut_freely(role.collective) ? grid_.stride(k_) : role.ranks) {}

  Schedule schedule() const { return {blocks_, {lane()}}; }

 private:
  Lane lane() const {
    const Lane rings = long_all_gather();
    switch (role_.collective) {
      case all_gather:
        return then(short_all_gather(), rings);
      case reduce_scatter:
        return then(reversed_reducing(rings), short_reduce_scatter());
      case all_reduce:
        return then(then(reversed_reducing(rings), short_all_reduce()), rings);
      case broadcast:
      case reduce:
        return in_pieces(role_, scatter_pieces(), short_broadcast(role_.root), rings);
      default:
        return from_outward(role_.collective, scatter_on_grid(grid_, k_, role_.root, role_.rank));
    }
  }

  Lane long_all_gather() const {
    Lane lane{role_.rank};
    for (int dimension = k_ - 1; dimension >= 0; --dimension) {
      const auto ring = [&](int index, int /*ranks*/) {
        return ring_all_gather_among(grid_.line(role_.rank, dimension), index, role_.placement);
      };
      lane = then(std::move(lane), grid_.along(dimension, role_.rank, blocks_, ring));
    }
    return lane;
  }

  Lane short_all_gather() const {
    return backwards(k_, grid_.dimensions(), [&](int rank, int ranks) {
      return leaders_all_gather(uses_trees_ ? ceil_log2(ranks) : 0, rank, ranks);
    });
  }

  Lane short_reduce_scatter() const {
    return forwards(k_, grid_.dimensions(), [&](int rank, int ranks) {
      return leaders_reduce_scatter(uses_trees_ ? ceil_log2(ranks) : 0, rank, ranks);
    });
  }

  Lane short_all_reduce() const {
    if (!uses_trees_) return forwards(k_, grid_.dimensions(), doubling_all_reduce);
    const Lane down = short_broadcast(0);
    return then(reversed_reducing(down), down);
  }

  Lane scatter_pieces() const {
    Lane lane{role_.rank};
    for (int dimension = 0; dimension < k_; ++dimension) {
      const bool has_data = grid_.agree(role_.rank, role_.root, dimension + 1, grid_.dimensions());
      lane =
          then(std::move(lane), only_if(has_data, from_root(dimension, role_.root, tree_scatter)));
    }
    return lane;
  }

  // The last dimension first, so that its slow links are crossed once.
  Lane short_broadcast(int root) const {
    Lane lane{role_.rank};
    for (int dimension = grid_.dimensions() - 1; dimension >= k_; --dimension) {
      const bool has_data = grid_.agree(role_.rank, root, k_, dimension);
      lane = then(std::move(lane), only_if(has_data, from_root(dimension, root, tree_broadcast)));
    }
    return lane;
  }

  Lane from_root(int dimension, int root, RootedAlgorithm algorithm) const {
    return grid_.along(dimension, role_.rank, blocks_, [&](int rank, int ranks) {
      return algorithm(grid_.coordinate(root, dimension), rank, ranks);
    });
  }

  Lane forwards(int first, int last, const LineAlgorithm& algorithm) const {
    Lane lane{role_.rank};
    for (int dimension = first; dimension < last; ++dimension) {
      lane = then(std::move(lane), grid_.along(dimension, role_.rank, blocks_, algorithm));
    }
    return lane;
  }

  Lane backwards(int first, int last, const LineAlgorithm& algorithm) const {
    Lane lane{role_.rank};
    for (int dimension = last - 1; dimension >= first; --dimension) {
      lane = then(std::move(lane), grid_.along(dimension, role_.rank, blocks_, algorithm));
    }
    return lane;
  }

  Grid grid_;
  int k_;
  bool uses_trees_;
  const Role& role_;
  int blocks_;
};

Schedule build(const Spec& spec, const Role& role) {
  if (!has_rows(spec)) return Hybrid(spec, role).schedule();
  const Partition& rows = has_socket_rows(spec) ? role.placement.sockets : role.placement.hosts;
  return {role.ranks, {from_all_gather(role.collective, rows_all_gather(role, rows))}};
}

Spec spelled(const Sides& sides, int k, bool trees = false) {
  Spec::Parameters parameters;
  if (k != count_of(sides)) parameters["k"] = std::to_string(k);
  if (k != count_of(sides) && trees) parameters["short"] = "tree";
  return with_sides("mesh", sides, parameters);
}

Spec by_rows(const std::string& rows) {
  return Spec("mesh", {{"rows", rows}});
}

void check_parameters(const Spec& spec) {
  check_sides(spec);
  has_socket_rows(spec);
  uses_trees(spec);
  require(!has_rows(spec) || spec.parameters().size() == 1, spec.text(),
          ": rows takes no other parameter");
  require(spec.has("dims") || has_rows(spec) || spec.parameters().empty(), spec.text(), ": ",
          spec.has("k") ? "k" : "short", " needs dims, as in mesh(dims=2x4, k=1)");
  require(long_dimensions(spec) <= Grid(spec).dimensions(), spec.text(), ": k is from 0 to ",
          Grid(spec).dimensions(), ", the number of dimensions");
}

bool is_ragged(const Partition& rows) {
  return rows.common_size() * rows.count() != rows.first(rows.count());
}

Spec fit(const Spec& spec, Collective collective, const Placement& placement) {
  if (has_rows(spec)) return spec;
  if (!spec.has("dims") && !has_root(collective) && is_ragged(placement.hosts)) {
    return by_rows("hosts");
  }
  const Sides sides = fit_sides(spec, placement);
  return spelled(sides, spec.number("k", count_of(sides)),
                 uses_trees(spec) && !has_root(collective));
}

Specs variants(Collective collective, int ranks) {
  Specs specs;
  for (const Sides& sides : factorings(ranks)) {
    for (int k = count_of(sides); k >= 0; --k) {
      specs.push_back(spelled(sides, k));
      if (k < count_of(sides) && !has_root(collective)) specs.push_back(spelled(sides, k, true));
    }
  }
  specs.insert(specs.end(), {by_rows("hosts"), by_rows("sockets")});
  return specs;
}

// The sides cut into primes: with the best k, that is Chan's optimal hybrid on a cube.
Sides finest(const Sides& sides) {
  Sides primes;
  for (int side : sides) {
    for (int factor = 2; side > 1; ++factor) {
      for (; side % factor == 0; side /= factor) primes.push_back(factor);
    }
  }
  return primes;
}

// The meshes that line up with the machine, or else the squarest.
Specs candidates(Collective collective, const Placement& placement) {
  Specs specs;
  const auto add = [&](const Sides& sides, int fewest, int most) {
    for (int k = most; k >= fewest && sides.size() > 1; --k) specs.push_back(spelled(sides, k));
  };
  const Sides aligned = aligned_sides(placement);
  const Sides primes = finest(aligned);
  add(two_sides(placement), 1, 2);
  for (const Partition& tier : placement.tiers) {
    const int row = tier.common_size();
    if (row > 1) add({row, ranks_of(placement) / row}, 2, 2);
  }
  add(aligned, has_root(collective) ? 0 : 1, count_of(aligned));
  if (is_cut_freely(collective)) add(primes, 1, count_of(primes));
  if (has_root(collective)) return specs;
  if (is_ragged(placement.hosts)) specs.push_back(by_rows("hosts"));
  if (is_ragged(placement.sockets) && placement.sockets != placement.hosts) {
    specs.push_back(by_rows("sockets"));
  }
  return specs;
}

}  // namespace

Family mesh_family() {
  return {
      .name = "mesh",
      .collectives = {all_reduce, all_gather, reduce_scatter, broadcast, reduce, scatter, gather},
      .build = build,
      .parameters = {"dims", "k", "rows", "short"},
      .check = check_parameters,
      .implements = [](const Spec& spec,
                       Collective collective) { return !has_rows(spec) || !has_root(collective); },
      .fit = fit,
      .variants = variants,
      .candidates = candidates,
  };
}

}  // namespace meshccl
