// One thread's share of an image: the channels that it owns, and the positions that it visits.
#pragma once

#include "norm/block.h"

namespace dlops::norm {

struct Position {
  u32 row, pixel;
  bool valid;
};

template <class Config>
struct Tile {
  using T = typename Config::T;
  static constexpr Access kAccess = static_cast<Access>(Config::access);
  static constexpr int kThreads = Config::threads;
  static constexpr int kElements = Config::elements;  // at one position
  static constexpr int kChannels = kAccess == Access::pixels ? 1 : kElements;
  static constexpr int kPixels = kElements / kChannels;
  static constexpr bool kWritesVectors = kAccess != Access::strided;
  static constexpr bool kReadsVectors = kWritesVectors && kAccess != Access::transposing;

  // A position's elements as they were read, so that waiting for them can be put off.
  struct Raw {
    static constexpr int kWidth = kReadsVectors ? kElements : 1;
    Vector<T, kWidth> part[kElements / kWidth];

    DLOPS_DEVICE float operator[](int index) const { return part[index / kWidth][index % kWidth]; }
  };

  const Walk& walk;
  u32 column, row;
  u32 tile_start, tile_channels;
  u32 chunk, batch, frame;
  u32 first_position, end_position;  // the end is 0 for a thread without channels

  DLOPS_DEVICE Tile(const Walk& walk, u32 block) : walk(walk) {
    u32 distant = thread_index();
    const u32 adjacent = walk.neighbours.peel(distant);
    column = walk.rows_adjacent ? distant : adjacent;
    row = walk.rows_adjacent ? adjacent : distant;
    tile_channels = walk.columns * kChannels;
    go_to_tile(walk.tiles.peel(block));
    chunk = walk.chunks.peel(block);
    frame = walk.frames.peel(block);
    batch = block;
    first_position = chunk * walk.steps * Config::unroll * walk.rows + row;
  }

  DLOPS_DEVICE void go_to_tile(u32 index) {
    tile_start = index * tile_channels;
    end_position = in_block() && has_channel(0) ? walk.positions : 0;
  }

  // Which of the thread's channels an element of a position belongs to.
  DLOPS_DEVICE static constexpr int owner(int element) { return element / kPixels; }

  // Counted from the tile's start. Single elements interleave, so that neighbours read neighbours.
  DLOPS_DEVICE u32 local_channel(int owned) const {
    return kWritesVectors ? column * kChannels + owned : column + owned * walk.columns;
  }
  DLOPS_DEVICE bool has_channel(int owned) const {
    return tile_start + local_channel(owned) < walk.channels;
  }
  DLOPS_DEVICE bool in_block() const { return column < walk.columns && row < walk.rows; }
  DLOPS_DEVICE u32 channels_present() const {
    return min_of(tile_channels, walk.channels - tile_start);
  }
  DLOPS_DEVICE u32 slice() const { return batch * walk.frames.value + frame; }
  DLOPS_DEVICE u32 sample() const { return walk.slices_per_sample.divide(slice()); }

  DLOPS_DEVICE Position position(u32 step, int turn) const {
    u32 index = first_position + (step * Config::unroll + turn) * walk.rows;
    const bool valid = index < end_position;
    const u32 pixel = walk.width.peel(index);
    return {index, pixel, valid};
  }

  // The thread's first channel at the first position of a frame. Null for an absent image.
  DLOPS_DEVICE char* origin(const Operand& image, u32 of_frame) const {
    return image.data + (batch * image.batch + of_frame * image.frame +
                         (tile_start + local_channel(0)) * image.channel);
  }
  DLOPS_DEVICE char* origin(const Operand& image) const { return origin(image, frame); }

  // Zeros where the position or a channel does not exist.
  DLOPS_DEVICE Raw read(const Operand& image, char* origin, Position at) const {
    Raw raw{};
    DLOPS_UNROLL
    for (int part = 0; part < kElements / Raw::kWidth; ++part) {
      if (at.valid && (kWritesVectors || part == 0 || has_channel(part))) {
        raw.part[part] = load_vector<Raw::kWidth>(address(image, origin, at, part));
      }
    }
    return raw;
  }

  DLOPS_DEVICE void read_step(const Operand& image, char* origin, u32 step,
                              Raw (&raws)[Config::unroll]) const {
    DLOPS_UNROLL
    for (int turn = 0; turn < Config::unroll; ++turn) {
      raws[turn] = read(image, origin, position(step, turn));
    }
  }

  DLOPS_DEVICE void write(const Operand& image, char* origin, Position at,
                          const float (&values)[kElements]) const {
    if (!at.valid) return;
    if constexpr (kWritesVectors) {
      store_vector(address(image, origin, at, 0), Vector<T, kElements>::rounded(values));
    } else {
      DLOPS_UNROLL
      for (int owned = 0; owned < kChannels; ++owned) {
        if (has_channel(owned)) *address(image, origin, at, owned) = from_float<T>(values[owned]);
      }
    }
  }

  // A parameter of type T or float32. The last channel's stands in for those past it.
  DLOPS_DEVICE void read_owned(const ChannelVector& vector, float if_absent,
                               float (&values)[kChannels]) const {
    const auto read_as = [&](const auto* data) {
      DLOPS_UNROLL
      for (int owned = 0; owned < kChannels; ++owned) {
        const u32 channel = min_of(tile_start + local_channel(owned), walk.channels - 1);
        values[owned] = data == nullptr ? if_absent : to_float(data[channel * vector.stride]);
      }
    };
    if (sizeof(T) == 4 || vector.dtype == DType::f32) {
      read_as(static_cast<const f32*>(vector.data));
    } else {
      read_as(static_cast<const T*>(vector.data));
    }
  }

  // Hands each thread its channels' entries of a table that the block has just written.
  template <class Entry>
  DLOPS_DEVICE void take_owned(const Entry* table, Entry (&owned)[kChannels]) const {
    block_barrier();
    DLOPS_UNROLL
    for (int index = 0; index < kChannels; ++index) {
      owned[index] = in_block() && has_channel(kWritesVectors ? 0 : index)
                         ? table[local_channel(index)]
                         : Entry{};
    }
  }

  // Works out entry_of(channel) once in the block for each channel, and hands it to its owners.
  template <class Entry, class Make>
  DLOPS_DEVICE void share_out(Entry* table, Entry (&owned)[kChannels], const Make& entry_of) const {
    DLOPS_NO_UNROLL
    for (u32 local = thread_index(); local < channels_present(); local += kThreads) {
      table[local] = entry_of(tile_start + local);
    }
    take_owned(table, owned);
  }

  // Leaves the block's total for each of the tile's channels at the start of `table`.
  DLOPS_DEVICE void add_over_rows(Pair* table, const Pair (&sums)[kChannels]) const {
    if (in_block()) {
      DLOPS_UNROLL
      for (int owned = 0; owned < kChannels; ++owned) {
        table[row * tile_channels + local_channel(owned)] = sums[owned];
      }
    }
    add_rows<kThreads>(table, walk.rows, tile_channels);
  }

  DLOPS_DEVICE Pair& partial(const Partials& partials, u32 local) const {
    u32 sample = slice();
    const u32 piece = walk.slices_per_sample.peel(sample) * walk.chunks.value + chunk;
    const i64 list = static_cast<i64>(sample) * walk.channels + tile_start + local;
    return partials.data[list * partials.pieces.value + piece];
  }

 private:
  DLOPS_DEVICE T* address(const Operand& image, char* origin, Position at, int owned) const {
    const i64 channel_step = kWritesVectors ? image.channel : image.channel * walk.columns;
    char* const position = origin + at.row * image.row + at.pixel * image.pixel;
    return reinterpret_cast<T*>(position + owned * channel_step);
  }
};

}  // namespace dlops::norm
