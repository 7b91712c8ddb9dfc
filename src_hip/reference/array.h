// A strided tensor of any type, as the reference kernels read and write it.
#pragma once

#include "reference/numbers.h"

namespace dlops::reference {

// Coordinates, extents or strides, in a View's axes. A weight's `n` is its filter.
struct Point {
  i64 n, g, c, d, h, w;

  DLOPS_SHARED_CODE i64 product() const { return n * g * c * d * h * w; }
  DLOPS_SHARED_CODE Point operator+(const Point& o) const {
    return {n + o.n, g + o.g, c + o.c, d + o.d, h + o.h, w + o.w};
  }

  // The coordinates of an element within these extents, counted channels-last.
  DLOPS_SHARED_CODE Point unflatten(i64 index) const {
    Point at;
    at.c = peel(index, c);
    at.g = peel(index, g);
    at.w = peel(index, w);
    at.h = peel(index, h);
    at.d = peel(index, d);
    at.n = index;
    return at;
  }

 private:
  DLOPS_SHARED_CODE static i64 peel(i64& index, i64 extent) {
    if (extent == 1) return 0;
    const i64 whole = index;
    index = static_cast<i64>(static_cast<u64>(whole) / static_cast<u64>(extent));
    return whole - index * extent;
  }
};

enum class Format : i32 { f32, f16, bf16, f64 };  // DType's values, and one for scratch

// A stride of 0 repeats a value along an axis: that is how statistics and parameters broadcast.
struct Array {
  void* data;  // null if absent
  Format format;
  Point shape, stride;

  DLOPS_SHARED_CODE i64 offset(const Point& at) const {
    return at.n * stride.n + at.g * stride.g + at.c * stride.c + at.d * stride.d + at.h * stride.h +
           at.w * stride.w;
  }

  DLOPS_SHARED_CODE double load(i64 offset) const {
    if (format == Format::f32) return static_cast<const float*>(data)[offset];
    if (format == Format::f64) return static_cast<const double*>(data)[offset];
    const u16 bits = static_cast<const u16*>(data)[offset];
    return format == Format::f16 ? Narrow<10>::decode(bits) : Narrow<7>::decode(bits);
  }

  DLOPS_SHARED_CODE void store(i64 offset, double value) const {
    if (format == Format::f32) {
      static_cast<float*>(data)[offset] = static_cast<float>(value);
    } else if (format == Format::f64) {
      static_cast<double*>(data)[offset] = value;
    } else {
      static_cast<u16*>(data)[offset] =
          format == Format::f16 ? Narrow<10>::encode(value) : Narrow<7>::encode(value);
    }
  }

  DLOPS_SHARED_CODE double get(const Point& at, double if_absent = 0) const {
    return data ? load(offset(at)) : if_absent;
  }
  DLOPS_SHARED_CODE void set(const Point& at, double value) const {
    if (data) store(offset(at), value);
  }
};

// One spatial axis of a padding or of a convolution.
struct Window {
  i64 before, stride, dilation, upsample;
  PadMode mode;

  // The unpadded coordinate that a padded one reads, or -1 for a zero.
  DLOPS_SHARED_CODE i64 source(i64 padded, i64 extent) const {
    const i64 last = extent * upsample - 1;
    i64 at = padded - before;
    if (at < 0 || at > last) {
      if (mode == PadMode::zeros) return -1;
      const i64 edge = at < 0 ? 0 : last;
      at = mode == PadMode::replicate ? edge : 2 * edge - at;
    }
    return upsample == 1 ? at : at / upsample;
  }

  DLOPS_SHARED_CODE i64 input_of(i64 output, i64 tap, i64 extent) const {
    return source(output * stride + tap * dilation, extent);
  }

  // The output that meets this input at this tap, or -1.
  DLOPS_SHARED_CODE i64 output_of(i64 input, i64 tap, i64 extent) const {
    const i64 scaled = input + before - tap * dilation;
    const i64 output = stride == 1 ? scaled : scaled / stride;
    return scaled >= 0 && output * stride == scaled && output < extent ? output : -1;
  }
};

struct Windows {
  Window d, h, w;
};

}  // namespace dlops::reference
