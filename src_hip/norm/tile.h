// One thread's share of an image: the channels that it owns, and the positions that it visits.
#pragma once

#include "norm/block.h"

namespace dlops::norm {

struct Position {
  u32 row, pixel;
  bool valid;
};

// A thread's channels of one slice of an image. Strides are in bytes.
struct Cursor {
  char* origin;
  i64 row, pixel, owned_channel;
};

// A step is `kTurns` positions, which a thread reads together.
template <class Config, int kTurns = Config::unroll>
struct Tile {
  using T = typename Config::T;
  static constexpr Access kAccess = static_cast<Access>(Config::access);
  static constexpr int kThreads = Config::threads;
  static constexpr int kElements = Config::elements;  // at one position
  static constexpr int kChannels = kAccess == Access::pixels ? 1 : kElements;
  static constexpr int kPixels = kElements / kChannels;
  static constexpr int kStepElements = kTurns * kElements;
  static constexpr bool kWritesVectors = kAccess != Access::strided;
  static constexpr bool kReadsVectors = kWritesVectors && kAccess != Access::transposing;

  // A step's elements as they were read, so that waiting for them can be put off.
  template <class Element>
  struct RawOf {
    static constexpr int kWidth = kReadsVectors ? kElements : 1, kParts = kElements / kWidth;
    Vector<Element, kWidth> part[kTurns * kParts] = {};

    DLOPS_DEVICE float operator[](int index) const { return part[index / kWidth][index % kWidth]; }
  };
  using Raw = RawOf<T>;
  using Values = float[kStepElements];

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
    first_position = chunk * walk.steps * kTurns * walk.rows + row;
  }

  DLOPS_DEVICE void go_to_tile(u32 index) {
    tile_start = index * tile_channels;
    end_position = in_block() && has_channel(0) ? walk.positions : 0;
  }

  // Which of the thread's channels an element of a step belongs to.
  DLOPS_DEVICE static constexpr int owner(int element) { return element % kElements / kPixels; }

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
    u32 index = first_position + (step * kTurns + turn) * walk.rows;
    const bool valid = index < end_position;
    const u32 pixel = walk.width.peel(index);
    return {index, pixel, valid};
  }

  DLOPS_DEVICE Cursor cursor(const Operand& image, u32 of_frame) const {
    const i64 channel = tile_start + local_channel(0);
    const i64 channel_step = kWritesVectors ? image.channel : image.channel * walk.columns;
    return {image.data + (batch * image.batch + of_frame * image.frame + channel * image.channel),
            image.row, image.pixel, channel_step};
  }
  DLOPS_DEVICE Cursor cursor(const Operand& image) const { return cursor(image, frame); }

  template <class Element = T>
  DLOPS_DEVICE static Element* address(const Cursor& image, Position at, int owned) {
    char* const position = image.origin + at.row * image.row + at.pixel * image.pixel;
    return reinterpret_cast<Element*>(position + owned * image.owned_channel);
  }

  // Leaves `raw` as it is if the position does not exist. The first channel stands in for a
  // missing one.
  template <class Element>
  DLOPS_DEVICE void read(const Cursor& image, Position at, int turn, RawOf<Element>& raw) const {
    if (!at.valid) return;
    DLOPS_UNROLL
    for (int part = 0; part < Raw::kParts; ++part) {
      const int owned = kWritesVectors || part == 0 || has_channel(part) ? part : 0;
      raw.part[turn * Raw::kParts + part] =
          load_vector<Raw::kWidth>(address<Element>(image, at, owned));
    }
  }

  template <class Element>
  DLOPS_DEVICE void read_step(const Cursor& image, u32 step, RawOf<Element>& raw) const {
    DLOPS_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) read(image, position(step, turn), turn, raw);
  }

  // Adds a step of an optional image. `spare` lends its registers.
  DLOPS_DEVICE void add_step(const Operand& image, u32 step, Raw& spare, Values& values) const {
    if (image.data == nullptr) return;
    read_step(cursor(image), step, spare);
    DLOPS_UNROLL
    for (int at = 0; at < kStepElements; ++at) values[at] += spare[at];
  }

  DLOPS_DEVICE void write_step(const Cursor& image, u32 step, const Values& values) const {
    constexpr int kWidth = kWritesVectors ? kElements : 1;
    DLOPS_UNROLL
    for (int first = 0; first < kStepElements; first += kWidth) {
      float part[kWidth];
      DLOPS_UNROLL
      for (int index = 0; index < kWidth; ++index) part[index] = values[first + index];
      const Position at = position(step, first / kElements);
      const int owned = first % kElements;
      T* const to = address(image, at, owned);
      const auto rounded = Vector<T, kWidth>::rounded(part);
      if (at.valid && (owned == 0 || has_channel(owned))) store_vector(to, rounded);
    }
  }

  // Calls visit(element) for the elements of a step's positions that exist.
  template <class Visit>
  DLOPS_DEVICE void for_present(u32 step, const Visit& visit) const {
    DLOPS_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if (!position(step, turn).valid) continue;
      DLOPS_UNROLL
      for (int index = 0; index < kElements; ++index) visit(turn * kElements + index);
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
    if (const u32 local = thread_index(); local < channels_present()) {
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
};

}  // namespace dlops::norm
