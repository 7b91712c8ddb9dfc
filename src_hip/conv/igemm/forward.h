// Forward convolution as an implicit GEMM. Backward-data is the same kernel, run once a phase.
#pragma once

#include "activation.h"
#include "conv/igemm/drain.h"
#include "conv/igemm/forward_loader.h"

namespace dlops {

template <class Config>
struct IgemmForward {
  using Args = IgemmForwardArgs;
  using T = typename Config::T;
  using Loader = ForwardLoader<Config>;
  using Loop = typename Loader::Loop;
  using Tile = typename Loop::Tile;
  static constexpr int kVector = 16 / sizeof(T);
  using Rows = Drain<Tile, kVector>;

  struct alignas(16) PixelOffsets {
    i64 out, residual;
  };
  union Shared {
    typename Loop::Shared loop;
    struct {
      typename Rows::Shared drain;
      PixelOffsets pixels[Config::tile_m];
    } epilogue;
  };

  DLOPS_DEVICE static void run(const Args& args, Shared& shared) {
    const ForwardBlock block = ForwardBlock::find<Config>(args);
    Loader loader(args, block);
    Tile tile;
    Loop::run(loader, tile, shared.loop);
    locate_pixels(args, block, shared.epilogue.pixels);
    block_barrier();
    store_tile(args, block, tile, shared);
  }

 private:
  DLOPS_DEVICE static void locate_pixels(const Args& args, const ForwardBlock& block,
                                         PixelOffsets* offsets) {
    DLOPS_NO_UNROLL
    for (u32 index = thread_index(); index < Config::tile_m; index += Tile::kWaves * kWaveSize) {
      u32 sample = block.first_pixel + index;
      const u32 column = args.width.outputs.peel(sample), row = args.height.outputs.peel(sample);
      const auto offset_in = [&](const Destination& to) {
        return block.group * to.group_stride + block.depth * to.depth_stride +
               sample * to.sample_stride + row * to.row_stride + column * to.column_stride;
      };
      offsets[index] = {offset_in(args.out), offset_in(args.residual)};
    }
  }

  DLOPS_DEVICE static void store_tile(const Args& args, const ForwardBlock& block, Tile& tile,
                                      Shared& shared) {
    Rows drain(shared.epilogue.drain);
    const u32 filter = block.first_filter + drain.column();
    const i32 filters = args.filters - filter;  // from this lane's first on
    const u32 rows = filters > 0 ? args.pixels - block.first_pixel : 0;
    const bool whole = args.vector_stores && filters >= kVector;
    const bool has_residual = args.residual.data != nullptr;
    T* const out = static_cast<T*>(args.out.data) + filter * args.out.channel_stride;
    const T* const residual =
        static_cast<const T*>(args.residual.data) + filter * args.residual.channel_stride;
    const PixelOffsets* const pixels = shared.epilogue.pixels;

    float bias[kVector] = {};
    if (args.bias.data != nullptr) load_bias(args, block, filter, bias);

    DLOPS_NO_UNROLL
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      // A whole pass's residuals are requested at once, so that their latency is paid once.
      Vector<T, kVector> residuals[Rows::kRounds] = {};
      DLOPS_UNROLL
      for (int round = 0; round < Rows::kRounds; ++round) {
        const u32 row = drain.row(pass, round);
        if (has_residual && whole && row < rows) {
          residuals[round] = load_vector<kVector>(residual + pixels[row].residual);
        }
      }
      drain.start_pass(tile);

      DLOPS_NO_UNROLL
      for (int round = 0; round < Rows::kRounds; ++round) {
        const u32 row = drain.row(pass, round);
        if (row >= rows) break;
        float values[kVector];
        drain.read(round, values);
        DLOPS_UNROLL
        for (int index = 0; index < kVector; ++index) values[index] += bias[index];
        if (has_residual) {
          if (!whole) {
            residuals[0] =
                gather(residual + pixels[row].residual, args.residual.channel_stride, filters);
          }
          DLOPS_UNROLL
          for (int index = 0; index < kVector; ++index) values[index] += residuals[0][index];
          DLOPS_UNROLL
          for (int later = 1; later < Rows::kRounds; ++later)
            residuals[later - 1] = residuals[later];
        }
        activate_all(args.activation, values);
        if (whole) {
          store_vector(out + pixels[row].out, Vector<T, kVector>::rounded(values));
        } else {
          scatter(out + pixels[row].out, args.out.channel_stride, filters, values);
        }
      }
    }
  }

  // Filters past the end repeat the last, so that no load waits behind a branch.
  DLOPS_DEVICE static void load_bias(const Args& args, const ForwardBlock& block, u32 filter,
                                     float (&bias)[kVector]) {
    const auto load = [&](const auto* data) {
      data += block.group * args.bias_group_stride * args.bias.stride;
      DLOPS_UNROLL
      for (int index = 0; index < kVector; ++index) {
        bias[index] = to_float(data[min_of(filter + index, args.filters - 1) * args.bias.stride]);
      }
    };
    if (sizeof(T) == 4 || args.bias.dtype == DType::f32) {
      load(static_cast<const f32*>(args.bias.data));
    } else {
      load(static_cast<const T*>(args.bias.data));
    }
  }

  DLOPS_DEVICE static Vector<T, kVector> gather(const T* from, i64 stride, i32 count) {
    T elements[kVector];
    DLOPS_UNROLL
    for (int index = 0; index < kVector; ++index) {
      elements[index] = *from;
      from += index + 1 < count ? stride : 0;
    }
    return bit_cast<Vector<T, kVector>>(elements);
  }

  DLOPS_DEVICE static void scatter(T* to, i64 stride, i32 count, float (&values)[kVector]) {
    DLOPS_NO_UNROLL
    for (i32 left = min_of(count, i32{kVector}); left > 0; --left, to += stride) {
      *to = from_float<T>(values[0]);
      DLOPS_UNROLL
      for (int index = 1; index < kVector; ++index) values[index - 1] = values[index];
    }
  }
};

}  // namespace dlops
