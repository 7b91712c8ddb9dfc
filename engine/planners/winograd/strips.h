// Cuts a convolution's result into boxes of Winograd's tiles, whose planes fit a bound.
#pragma once

#include <cmath>
#include <vector>

#include "conv/winograd/args.h"
#include "planning/schedule.h"

namespace dlops::winograd {

// In samples, frames, and tiles along H and W.
struct Strip {
  Extents origin, shape;

  i64 frame_tiles() const { return shape[kH] * shape[kW]; }
  i64 sample_tiles() const { return shape[kD] * frame_tiles(); }

  // Its part of an image that is absent, or has the shape of `out`.
  View outputs(View image, const View& out, i64 tile_width) const {
    for (const int axis : {kN, kD, kH, kW}) {
      const i64 step = axis == kW ? tile_width : axis == kH ? kTileOutputs : 1;
      const i64 first = origin[axis] * step;
      image = image.slice(axis, first, std::min(shape[axis] * step, out.shape[axis] - first));
    }
    return image;
  }
};

inline constexpr i64 kMostAlongGrid = 1 << 15;

struct Tiling {
  i64 width;  // of a tile, in outputs
  i64 frame_taps;
  i64 input_bytes, product_bytes = 0;  // of a tile's planes
  i64 most_samples = kMostAlongGrid;   // of a strip
  double waves_of_tile = 0;            // of the product's blocks, if they are known
};

// The height, from `most` down, whose strips leave the fewest blocks idle in their last waves.
inline i64 strip_height(i64 rows, i64 most, double waves_of_row) {
  constexpr i64 kTried = 16;
  constexpr double kWavesBetweenStrips = 0.4;
  const auto strip = [&](i64 height) {
    return height == 0 ? 0 : std::ceil(height * waves_of_row) + kWavesBetweenStrips;
  };
  const auto waves = [&](i64 height) {
    return rows / height * strip(height) + strip(rows % height);
  };
  i64 best = even_piece(rows, most);
  for (i64 height = std::min(most, rows); height > std::max<i64>(most - kTried, 0); --height) {
    if (waves(height) < waves(best) - 1e-6) best = height;
  }
  return best;
}

// Rows are cut before frames, since the frames at a cut are transformed twice. The first strip is
// the largest.
inline std::vector<Strip> cut_strips(const View& out, const Tiling& tiling, i64 limit) {
  constexpr i64 kMostStrips = 2048;
  const auto [tile_width, frame_taps, input_bytes, product_bytes, most_samples, waves] = tiling;
  const Extents all{out.shape[kN],
                    1,
                    1,
                    out.shape[kD],
                    ceil_div(out.shape[kH], kTileOutputs),
                    ceil_div(out.shape[kW], tile_width)};
  const i64 frame = input_bytes + product_bytes, halo = (frame_taps - 1) * input_bytes;
  Extents piece = all;
  piece[kW] = even_piece(all[kW], limit / (std::min(all[kD], 4 * frame_taps) * frame + halo));
  piece[kD] = even_piece(all[kD], std::min((limit / piece[kW] - halo) / frame, kMostAlongGrid));
  const i64 row = piece[kW] * (piece[kD] * frame + halo);
  piece[kH] = strip_height(all[kH], limit / row, waves * piece[kD] * piece[kW]);
  piece[kN] = even_piece(all[kN], std::min(limit / row / piece[kH], most_samples));

  std::vector<Strip> strips{{{}, all}};
  for (const int axis : {kN, kD, kH, kW}) {
    if (std::ssize(strips) * ceil_div(all[axis], piece[axis]) > kMostStrips) {
      decline("it would need over ", kMostStrips, " strips");
    }
    std::vector<Strip> finer;
    for (Strip strip : strips) {
      for (i64 start = 0; start < all[axis]; start += piece[axis]) {
        strip.origin[axis] = start;
        strip.shape[axis] = std::min(piece[axis], all[axis] - start);
        finer.push_back(strip);
      }
    }
    strips = std::move(finer);
  }
  return strips;
}

}  // namespace dlops::winograd
