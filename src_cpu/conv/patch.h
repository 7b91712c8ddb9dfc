// The part of a convolution's input that one tile of outputs reads, gathered as float32.
// Padding, upsampling, history, types and strides all end here: the inner loop sees only offsets.
#pragma once

#include "src_cpu/block.h"

namespace dlops::cpu {

struct ConvInput {
  View x, history;
  ConvGeometry geometry;
  Spatial upsample{1, 1, 1};

  // What output frame `frame` meets at `tap`: a view with one frame, or an absent one for zeros.
  View frame_at(i64 frame, i64 tap) const;
};

// Covers one frame of a box of samples, groups, channels and output rows and columns.
class Patch {
 public:
  // `tile` is the largest box. `order` is the patch's own, and vectors are read along
  // `vector_axis`, if it is one of the box's.
  Patch(const ConvInput& input, const Extents& filter, const Extents& tile, const AxisOrder& order,
        int vector_axis);

  const Extents& shape() const { return shape_; }
  i64 floats() const { return floats_; }

  // The distances between neighbouring outputs, and between neighbouring filter entries.
  Extents output_strides() const;
  Extents tap_strides() const;

  void gather(const Kernels& kernels, const ConvInput& input, const Block& frame, const Box& box,
              float* patch) const;

 private:
  // Along H or W, a patch holds each input once, or else one segment of inputs for each tap.
  struct Line {
    i64 taps, segments;
    i64 input_step;             // between neighbours in a segment
    i64 output_step, tap_step;  // in the patch

    i64 segment_length(i64 outputs) const {
      return (outputs - 1) * output_step + (taps - segments) * tap_step + 1;
    }
    i64 length(i64 outputs) const { return (segments - 1) * tap_step + segment_length(outputs); }
  };

  const Line& line(int axis) const { return lines_[axis - kH]; }

  template <class Visit>
  void for_each_run(const ConvInput& input, int axis, const Box& box, const Visit& visit) const;

  std::array<Line, 2> lines_;
  Extents shape_, stride_;
  i64 floats_;
};

}  // namespace dlops::cpu
