// The small kernels between two passes, which add up the blocks' partials in a fixed order.
#pragma once

#include "norm/block.h"

namespace dlops::norm {

// The threads that add one list.
template <int kThreads>
struct Team {
  u32 members, member, teams, team, list;
  bool busy;

  DLOPS_DEVICE Team(const Teams& all, u32 block) : members(all.members.value) {
    team = thread_index();
    member = all.members.peel(team);
    teams = all.members.divide(kThreads);
    list = block * teams + team;
    busy = list < all.lists;
  }

  // The sum of term(0) to term(count - 1). The whole block must call it.
  template <class Value, class Term>
  DLOPS_DEVICE Value sum(Value* table, u32 count, const Term& term) const {
    constexpr int kInFlight = 4;
    Value total{};
    DLOPS_NO_UNROLL
    for (u32 start = member; busy && start < count; start += kInFlight * members) {
      Value terms[kInFlight];
      DLOPS_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        terms[turn] = term(min_of(start + turn * members, count - 1));
      }
      DLOPS_UNROLL
      for (int turn = 1; turn < kInFlight; ++turn) {
        terms[0] = terms[0] + (start + turn * members < count ? terms[turn] : Value{});
      }
      total = total + terms[0];
    }
    table[member * teams + team] = total;
    add_rows<kThreads>(table, members, teams);
    return table[team];
  }

  DLOPS_DEVICE bool leads() const { return busy && member == 0; }
};

DLOPS_DEVICE void store(const WritableVector& vector, i64 offset, u32 index, float value) {
  store_from_float(vector.data, offset + index * vector.stride, vector.dtype, value);
}

// Each group's mean and rstd from its chunks' moments.
template <class Config>
struct Statistics {
  using Args = StatisticsArgs;

  // Of differences from the first chunk's mean. In float64, since that chunk may be an outlier.
  struct alignas(16) Sums {
    double differences, squares;

    DLOPS_DEVICE Sums operator+(Sums other) const {
      return {differences + other.differences, squares + other.squares};
    }
  };
  struct Shared {
    Sums table[Config::threads];
  };
  static constexpr bool kWaitsForStream = true;

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const u32 block = block_number(args.teams.blocks);
    if (block >= args.teams.blocks.count) return;
    const Team<Config::threads> team(args.teams, block);
    const u32 count = args.group_width * args.moments.pieces.value;
    u32 sample = min_of(team.list, args.teams.lists - 1);
    const Pair* const moments = args.moments.data + i64{sample} * count;
    const u32 group = args.groups.peel(sample);

    wait_for_stream();
    const auto fetch = [&](const WritableVector& running) {
      return Fetched(team.leads() ? running : WritableVector{}, group);
    };
    const Fetched old_mean = fetch(args.running_mean), old_var = fetch(args.running_var);
    const double pivot = moments[0].first;
    const Sums sums = team.sum(shared.table, count, [&](u32 index) {
      const Pair chunk = moments[index];
      const bool last = args.chunks.peel(index) + 1 == args.chunks.value;
      const double apart = chunk.first - pivot;
      const double weighted = (last ? args.last_chunk_elements : args.chunk_elements) * apart;
      return Sums{weighted, chunk.second + weighted * apart};
    });
    if (!team.leads()) return;

    const double offset = sums.differences * args.per_element;
    const float mean = pivot + offset, spread = sums.squares * args.per_element - offset * offset;
    const float variance = spread < 0.f ? 0.f : spread;
    store(args.mean, sample * args.sample_stride, group, mean);
    store(args.rstd, sample * args.sample_stride, group, reciprocal_root(variance + args.eps));
    const auto update = [&](const WritableVector& running, const Fetched& old, float value) {
      if (running.data == nullptr) return;
      store(running, 0, group, (1.f - args.momentum) * old.value_or(0.f) + args.momentum * value);
    };
    update(args.running_mean, old_mean, mean);
    update(args.running_var, old_var, variance * args.unbiasing);
  }
};

// The parameters' gradients, and what each group's statistics pass back to x.
template <class Config>
struct GradientTotals {
  using Args = GradientTotalsArgs;
  struct Shared {
    Pair sums[Config::threads];
  };
  static constexpr bool kWaitsForStream = true;

  DLOPS_DEVICE static void add_channels(const Args& args, Shared& shared, u32 block) {
    const Team<Config::threads> team(args.channel_teams, block);
    const u32 run = args.channel_partials.value;
    const i64 sample_stride = i64{args.channels} * args.sums.pieces.value;
    wait_for_stream();
    const Pair total = team.sum(shared.sums, args.samples * run, [&](u32 sample) {
      const u32 within = args.channel_partials.peel(sample);
      return args.sums.data[sample * sample_stride + i64{team.list} * run + within];
    });
    if (!team.leads()) return;
    store(args.dbias, 0, team.list, total.first);
    store(args.dweight, 0, team.list, total.second);
  }

  DLOPS_DEVICE static void add_groups(const Args& args, Shared& shared, u32 block) {
    const Team<Config::threads> team(args.group_teams, block);
    const u32 count = args.group_width * args.sums.pieces.value;
    u32 sample = team.list;
    const u32 first_channel = args.groups.peel(sample) * args.group_width;
    wait_for_stream();
    const Pair total = team.sum(shared.sums, count, [&](u32 index) {
      const Pair sums = args.sums.data[i64{team.list} * count + index];
      const u32 channel = first_channel + args.sums.pieces.divide(index);
      const float weight = Fetched(args.weight, args.plane.divide(channel)).value_or(1.f);
      return Pair{weight * sums.first, weight * sums.second};
    });
    if (!team.leads()) return;
    args.group_means[team.list] = {total.first * args.per_element, total.second * args.per_element};
  }

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const u32 block = block_number(args.blocks), channel_blocks = args.channel_teams.blocks.count;
    if (block < channel_blocks) {
      add_channels(args, shared, block);
    } else if (block < args.blocks.count) {
      add_groups(args, shared, block - channel_blocks);
    }
  }
};

}  // namespace dlops::norm
