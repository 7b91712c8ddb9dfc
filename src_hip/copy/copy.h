// Copies between any two views: directly if they share their fastest axis, else through LDS.
#pragma once

#include "copy/copy_args.h"
#include "element.h"

namespace dlops {

struct CopyPlace {
  i64 from = 0, to = 0;
  bool valid = true;

  DLOPS_DEVICE void advance(const CopyAxis& axis, u32 steps) {
    from += steps * axis.from_stride;
    to += steps * axis.to_stride;
    valid = valid && steps < axis.valid;
  }

  template <int kFirst, int kCount>
  DLOPS_DEVICE void unflatten(const CopyAxis (&axes)[kCount], u32 rank, u32 index) {
    DLOPS_UNROLL
    for (u32 axis = kFirst; axis < kCount; ++axis) {
      if (axis < rank) advance(axes[axis], axes[axis].extent.peel(index));
    }
  }
};

// `kCount` elements that move with one instruction, as bits.
template <class Bits, int kCount>
struct alignas(sizeof(Bits) * kCount) CopyPack {
  static constexpr int kPerWord = 4 / sizeof(Bits);
  u32 word[kCount / kPerWord];

  // The element must still be zero.
  DLOPS_DEVICE void set(int index, u32 bits) {
    word[index / kPerWord] |= bits << index % kPerWord * 16;
  }
};

template <class Bits>
struct CopyPack<Bits, 1> {
  Bits element;

  DLOPS_DEVICE void set(int, u32 bits) { element = static_cast<Bits>(bits); }
};

template <class Config>
struct Move {
  using Args = MoveArgs;
  using Shared = NoSharedMemory;

  DLOPS_DEVICE static void run(const Args& args, Shared&) {
    if (args.mode == Args::Mode::move16) return move<CopyPack<u32, 4>>(args);
    if (args.mode == Args::Mode::move4) return move<u32>(args);
    if (args.mode == Args::Mode::move2) return move<u16>(args);
    if (args.mode == Args::Mode::gather2) return gather<u16>(args);
    if (args.mode == Args::Mode::gather4) return gather<u32>(args);
    if (args.mode == Args::Mode::narrow) return narrow(args);
    if (args.mode == Args::Mode::widen) return widen(args);
    each_item<1>(
        args,
        [&](const CopyPlace& place, u32) {
          return place.valid ? load_as_float(args.from + place.from, 0, args.from_dtype) : 0.f;
        },
        [&](char* to, float value) { store_from_float(to, 0, args.to_dtype, value); });
  }

 private:
  // All of a thread's loads are in flight before its first store.
  template <int kElementsPerItem, class Load, class Store>
  DLOPS_DEVICE static void each_item(const Args& args, Load load, Store store) {
    constexpr int kItems = Args::kItemsPerThread;
    const u32 first = block_x() * kItems * kCopyThreads + thread_index();
    decltype(load(CopyPlace{}, 0)) values[kItems] = {};
    i64 targets[kItems] = {};
    DLOPS_UNROLL
    for (int item = 0; item < kItems; ++item) {
      u32 index = first + item * kCopyThreads;
      if (index >= args.items) continue;
      const u32 element = args.axes[0].extent.peel(index) * kElementsPerItem;
      CopyPlace place;
      place.advance(args.axes[0], element);
      place.unflatten<1>(args.axes, args.rank, index);
      values[item] = load(place, element);
      targets[item] = place.to;
    }
    DLOPS_UNROLL
    for (int item = 0; item < kItems; ++item) {
      if (first + item * kCopyThreads < args.items) store(args.to + targets[item], values[item]);
    }
  }

  template <class Item, class Store>
  DLOPS_DEVICE static void move(const Args& args, Store store) {
    each_item<1>(
        args,
        [&](const CopyPlace& place, u32) {
          Item item{};
          if (place.valid) item = *reinterpret_cast<const Item*>(args.from + place.from);
          return item;
        },
        store);
  }

  template <class Item>
  DLOPS_DEVICE static void move(const Args& args) {
    move<Item>(args, [](char* to, Item item) { *reinterpret_cast<Item*>(to) = item; });
  }

  template <class T>
  using Few = Vector<T, Args::kConvertedTogether>;

  template <class To, class From>
  DLOPS_DEVICE static void store_as(char* to, const Few<From>& item) {
    float values[Args::kConvertedTogether];
    DLOPS_UNROLL
    for (int index = 0; index < Args::kConvertedTogether; ++index) values[index] = item[index];
    store_vector(reinterpret_cast<To*>(to), Few<To>::rounded(values));
  }

  DLOPS_DEVICE static void narrow(const Args& args) {
    move<Few<f32>>(args, [&](char* to, const Few<f32>& item) {
      args.to_dtype == DType::f16 ? store_as<f16>(to, item) : store_as<bf16>(to, item);
    });
  }

  DLOPS_DEVICE static void widen(const Args& args) {
    move<Few<f16>>(args, [&](char* to, const Few<f16>& item) {
      if (args.from_dtype == DType::f16) return store_as<f32>(to, item);
      store_as<f32>(to, bit_cast<Few<bf16>>(item));
    });
  }

  template <class Bits>
  DLOPS_DEVICE static void gather(const Args& args) {
    constexpr int kCount = 16 / sizeof(Bits);
    using Item = CopyPack<Bits, kCount>;
    const CopyAxis& along = args.axes[0];
    each_item<kCount>(
        args,
        [&](const CopyPlace& place, u32 element) {
          Item item{};
          DLOPS_UNROLL
          for (int index = 0; index < kCount; ++index) {
            if (!place.valid || element + index >= along.valid) continue;
            const char* from = args.from + place.from + index * along.from_stride;
            item.set(index, *reinterpret_cast<const Bits*>(from));
          }
          return item;
        },
        [](char* to, Item item) { *reinterpret_cast<Item*>(to) = item; });
  }
};

template <class Config>
struct Transpose {
  using Args = TransposeArgs;
  using Access = Args::Access;
  struct Shared {
    u32 words[Args::kPaddedBytes / 4];
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    if (args.element_bytes == 2) return turn<u16>(args, shared);
    turn<u32>(args, shared);
  }

 private:
  struct Tile {
    CopyPlace place;
    u32 row, column;
  };

  // How much of a tile's side lies before `end`.
  DLOPS_DEVICE static u32 within(u32 start, u32 length, u32 end) {
    return start < end ? min_of(length, end - start) : 0;
  }

  template <class Bits>
  DLOPS_DEVICE static void turn(const Args& args, Shared& shared) {
    constexpr int kVector = 16 / sizeof(Bits);
    Tile tile;
    u32 index = block_x();
    tile.row = args.row_tiles.peel(index) * args.tile_rows;
    tile.column = args.column_tiles.peel(index) * args.tile_columns;
    tile.place.template unflatten<0>(args.axes, args.rank, index);
    tile.place.from += tile.row * args.rows.from_stride + tile.column * args.columns.from_stride;
    tile.place.to += tile.row * args.rows.to_stride;

    Bits* const cells = reinterpret_cast<Bits*>(shared.words);
    if (args.loads == Access::elements) {
      load<Bits, 1, Args::kMostSingleLoads>(args, tile, cells);
    } else {
      load<Bits, kVector, Args::kTileBytes / 16 / kCopyThreads>(args, tile, cells);
    }
    block_barrier();
    if (args.stores == Access::flat) return store_flat<Bits, kVector>(args, tile, cells);
    if (args.stores == Access::vectors) return store<Bits, kVector>(args, tile, cells);
    store<Bits, 1>(args, tile, cells);
  }

  template <class Bits, int kCount, int kPasses>
  DLOPS_DEVICE static void load(const Args& args, const Tile& tile, Bits* cells) {
    using Pack = CopyPack<Bits, kCount>;
    u32 rows = tile.place.valid ? within(tile.row, args.tile_rows, args.rows.valid) : 0;
    u32 columns = within(tile.column, args.tile_columns, args.columns.valid);
    u32 loads = args.tile_rows * args.loads_per_row.value;
    if (args.loads == Access::flat) {
      columns *= rows;
      rows = 1;
      loads = args.loads_per_row.value;
    }
    const i64 column_stride = kCount > 1 ? i64{sizeof(Bits)} : args.columns.from_stride;

    Pack packs[kPasses] = {};
    DLOPS_UNROLL
    for (u32 pass = 0; pass < kPasses; ++pass) {
      if (pass * kCopyThreads >= loads) continue;
      u32 row = pass * kCopyThreads + thread_index();
      const u32 column = args.loads_per_row.peel(row) * kCount;
      if (row >= rows || column >= columns) continue;
      const i64 from = tile.place.from + row * args.rows.from_stride + column * column_stride;
      packs[pass] = *reinterpret_cast<const Pack*>(args.from + from);
    }
    DLOPS_UNROLL
    for (u32 pass = 0; pass < kPasses; ++pass) {
      u32 row = pass * kCopyThreads + thread_index();
      if (row >= loads) continue;
      const u32 column = args.loads_per_row.peel(row) * kCount;
      Bits* const cell = cells + row * args.pitch + column;
      if constexpr (kCount == 1) {
        *cell = packs[pass].element;
      } else {
        DLOPS_UNROLL
        for (int word = 0; word < 4; ++word)
          reinterpret_cast<u32*>(cell)[word] = packs[pass].word[word];
      }
    }
  }

  template <class Bits, int kCount>
  DLOPS_DEVICE static void store(const Args& args, const Tile& tile, const Bits* cells) {
    using Pack = CopyPack<Bits, kCount>;
    const u32 rows = within(tile.row, args.tile_rows, args.rows.extent.value);
    const u32 columns = within(tile.column, args.tile_columns, args.columns.extent.value);
    const i64 row_stride = kCount > 1 ? i64{sizeof(Bits)} : args.rows.to_stride;
    DLOPS_NO_UNROLL
    for (u32 next = thread_index(); next < columns * args.stores_per_column.value;
         next += kCopyThreads) {
      u32 column = next;
      const u32 row = args.stores_per_column.peel(column) * kCount;
      if (row >= rows) continue;
      Pack pack{};
      DLOPS_UNROLL
      for (int index = 0; index < kCount; ++index) {
        pack.set(index, cells[(row + index) * args.pitch + column]);
      }
      u32 run = tile.column + column;
      const i64 along = args.columns_per_run.peel(run) * args.columns.to_stride;
      const i64 to = tile.place.to + row * row_stride + along + run * args.run_stride;
      *reinterpret_cast<Pack*>(args.to + to) = pack;
    }
  }

  template <class Bits, int kCount>
  DLOPS_DEVICE static void store_flat(const Args& args, const Tile& tile, const Bits* cells) {
    using Pack = CopyPack<Bits, kCount>;
    const u32 rows = args.tile_rows;
    const u32 elements = rows * within(tile.column, args.tile_columns, args.columns.extent.value);
    char* const start = args.to + tile.place.to + tile.column * args.columns.to_stride;
    DLOPS_NO_UNROLL
    for (u32 first = thread_index() * kCount; first < elements; first += kCopyThreads * kCount) {
      u32 column = first;
      u32 row = args.stores_per_column.peel(column);
      Pack pack{};
      DLOPS_UNROLL
      for (int index = 0; index < kCount; ++index) {
        pack.set(index, cells[row * args.pitch + column]);
        column += ++row == rows;
        row = row == rows ? 0 : row;
      }
      *reinterpret_cast<Pack*>(start + first * sizeof(Bits)) = pack;
    }
  }
};

}  // namespace dlops
