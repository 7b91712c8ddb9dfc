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

  // Every member gets the sum of term(0) to term(count - 1). The whole block must call it.
  template <class Term>
  DLOPS_DEVICE Pair sum(Pair* table, u32 count, const Term& term) const {
    constexpr int kInFlight = 4;
    Pair total{};
    DLOPS_NO_UNROLL
    for (u32 start = member; busy && start < count; start += kInFlight * members) {
      Pair terms[kInFlight];
      DLOPS_UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        terms[turn] = term(min_of(start + turn * members, count - 1));
      }
      DLOPS_UNROLL
      for (int turn = 1; turn < kInFlight; ++turn) {
        if (start + turn * members < count) terms[0] = terms[0] + terms[turn];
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
  struct Shared {
    Pair means[Config::threads], squares[Config::threads];
  };

  DLOPS_DEVICE static void update(const WritableVector& running, u32 index, float momentum,
                                  float value) {
    if (running.data == nullptr) return;
    const float old = load_as_float(running.data, index * running.stride, running.dtype);
    store(running, 0, index, (1.f - momentum) * old + momentum * value);
  }

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const u32 block = block_number(args.teams.blocks);
    if (block >= args.teams.blocks.count) return;
    const Team<Config::threads> team(args.teams, block);
    const u32 count = args.group_width * args.moments.pieces.value;
    const Pair* const moments = args.moments.data + (team.busy ? i64{team.list} * count : 0);
    const auto elements = [&](u32 index) {
      const bool last = args.chunks.peel(index) + 1 == args.chunks.value;
      return last ? args.last_chunk_elements : args.chunk_elements;
    };

    const float pivot = moments[0].first;
    const Pair offset = team.sum(shared.means, count, [&](u32 index) {
      return Pair{elements(index) * (moments[index].first - pivot), 0.f};
    });
    const float rough_mean = pivot + offset.first / args.group_elements;
    const Pair sums = team.sum(shared.squares, count, [&](u32 index) {
      const Pair chunk = moments[index];
      const float apart = chunk.first - rough_mean, weighted = elements(index) * apart;
      return Pair{weighted, chunk.second + weighted * apart};
    });
    if (!team.leads()) return;

    const float correction = sums.first / args.group_elements, mean = rough_mean + correction;
    float variance = sums.second / args.group_elements - correction * correction;
    variance = variance < 0.f ? 0.f : variance;
    u32 sample = team.list;
    const u32 group = args.groups.peel(sample);
    store(args.mean, sample * args.sample_stride, group, mean);
    store(args.rstd, sample * args.sample_stride, group, reciprocal_root(variance + args.eps));
    update(args.running_mean, group, args.momentum, mean);
    update(args.running_var, group, args.momentum,
           variance * (args.group_elements / (args.group_elements - 1.f)));
  }
};

// The parameters' gradients, and what each group's statistics pass back to x.
template <class Config>
struct GradientTotals {
  using Args = GradientTotalsArgs;
  struct Shared {
    Pair sums[Config::threads];
  };

  DLOPS_DEVICE static void add_channels(const Args& args, Shared& shared, u32 block) {
    const Team<Config::threads> team(args.channel_teams, block);
    const u32 run = args.channel_partials.value;
    const i64 sample_stride = i64{args.channels} * args.sums.pieces.value;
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
    const Pair total = team.sum(shared.sums, count, [&](u32 index) {
      const Pair sums = args.sums.data[i64{team.list} * count + index];
      const u32 channel = first_channel + args.sums.pieces.divide(index);
      const float weight = channel_value(args.weight, args.plane.divide(channel), 1.f);
      return Pair{weight * sums.first, weight * sums.second};
    });
    if (!team.leads()) return;
    args.group_means[team.list] = {total.first / args.group_elements,
                                   total.second / args.group_elements};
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
